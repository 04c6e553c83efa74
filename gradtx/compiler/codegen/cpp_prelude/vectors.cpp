// Vectors of LANES elements, in the vector extension of GCC and Clang. No header is included, which keeps builds short.
// Each function has a portable form. Where GCC makes poor code of that, the processor's instruction is named instead.
typedef long long i64;
typedef unsigned short u16;
enum f16 : u16 {};
enum pair : unsigned char {};  // Of 4-bit codes. The first is in the low bits.
#define INLINE static inline __attribute__((always_inline))
#define RARELY(condition) __builtin_expect(bool(condition), 0)

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512VL__)
#define LANES 16
#define LANE_NUMBERS (ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#define X86_REGISTER "v"
#elif defined(__AVX2__) && defined(__F16C__)
#define LANES 8
#define LANE_NUMBERS (ints{0, 1, 2, 3, 4, 5, 6, 7})
#define X86_REGISTER "x"
#else
#define LANES 4
#define LANE_NUMBERS (ints{0, 1, 2, 3})
#endif
#define VECTOR(element, count) element __attribute__((vector_size(sizeof(element) * (count))))

// `ints` also hold booleans, as 0 or -1, and narrower integers and bfloat16 in their low bits.
typedef VECTOR(float, LANES) floats;
typedef VECTOR(int, LANES) ints;
typedef VECTOR(unsigned, LANES) unsigneds;
typedef VECTOR(u16, LANES) halves;
typedef VECTOR(signed char, LANES) bytes;
// A compiler would take a vector of two registers apart lane by lane, so 64-bit elements come in pairs of vectors.
typedef VECTOR(double, LANES / 2) half_doubles;
typedef VECTOR(i64, LANES / 2) half_longs;
typedef VECTOR(unsigned long long, LANES / 2) half_unsigned_longs;
struct doubles { half_doubles low, high; };
struct longs { half_longs low, high; };
typedef VECTOR(double, LANES) whole_doubles;
typedef VECTOR(i64, LANES) whole_longs;

template <class To, class From> INLINE To bits(const From& x) { To y; __builtin_memcpy(&y, &x, sizeof y); return y; }
template <class To> INLINE To read(const void* p) { To y; __builtin_memcpy(&y, p, sizeof y); return y; }
template <class From> INLINE void write(void* p, const From& x) { __builtin_memcpy(p, &x, sizeof x); }
// An instruction with one operand, for x86 and for Arm.
#define X86(To, text, x) ({ To y; asm(text : "=" X86_REGISTER(y) : X86_REGISTER(x)); y; })
#define X86_LOAD(To, text, T, p) ({ To y; asm(text " %1, %0" : "=" X86_REGISTER(y) : "m"(*(const T(*)[LANES])(p))); y; })
#define ARM(To, text, x) ({ To y; asm(text : "=w"(y) : "w"(x)); y; })

INLINE floats splat(float x) { return x - floats{}; }
INLINE ints splat(int x) { return x - ints{}; }
INLINE halves splat(f16 x) { return (u16)x - halves{}; }
INLINE doubles splat(double x) { return {x - half_doubles{}, x - half_doubles{}}; }
INLINE longs splat(i64 x) { return {x - half_longs{}, x - half_longs{}}; }

#define CONVERT __builtin_convertvector
#define WIDEN(To, Whole, x) ({ const Whole y = CONVERT(x, Whole); bits<To>(y); })
#define NARROW(To, Whole, x) ({ Whole y; __builtin_memcpy(&y, &x, sizeof y); CONVERT(y, To); })
INLINE floats to_floats(ints x) { return CONVERT(x, floats); }
INLINE floats to_floats(doubles x) { return NARROW(floats, whole_doubles, x); }
INLINE floats to_floats(longs x) { return NARROW(floats, whole_longs, x); }
INLINE ints to_ints(floats x) { return CONVERT(x, ints); }
INLINE ints to_ints(doubles x) { return NARROW(ints, whole_doubles, x); }
INLINE ints to_ints(longs x) { return NARROW(ints, whole_longs, x); }
INLINE ints to_ints(halves x) { return CONVERT(x, ints); }
INLINE doubles to_doubles(ints x) { return WIDEN(doubles, whole_doubles, x); }
INLINE doubles to_doubles(floats x) { return WIDEN(doubles, whole_doubles, x); }
INLINE doubles to_doubles(longs x) { return {CONVERT(x.low, half_doubles), CONVERT(x.high, half_doubles)}; }
INLINE longs to_longs(ints x) { return WIDEN(longs, whole_longs, x); }
INLINE longs to_longs(floats x) { return WIDEN(longs, whole_longs, x); }
INLINE longs to_longs(doubles x) { return {CONVERT(x.low, half_longs), CONVERT(x.high, half_longs)}; }

#if LANES == 16
INLINE halves to_halves(ints x) { return X86(halves, "vpmovdw %1, %0", x); }
INLINE bytes to_bytes(ints x) { return X86(bytes, "vpmovdb %1, %0", x); }
#elif LANES == 8
// AVX2 moves bytes only within each half of a register, so a second instruction joins the halves.
template <class To> INLINE To packed(ints x, ints bytes_of_halves, ints words) {
    asm("vpshufb %1, %0, %0\n\tvpermd %0, %2, %0" : "+&x"(x) : "x"(bytes_of_halves), "x"(words));
    return bits<To>(x);
}
INLINE halves to_halves(ints x) {
    return packed<halves>(x, ints{0x05040100, 0x0D0C0908, 0, 0, 0x05040100, 0x0D0C0908}, ints{0, 1, 4, 5});
}
INLINE bytes to_bytes(ints x) { return packed<bytes>(x, splat(0x0C080400), ints{0, 4}); }
#else
INLINE halves to_halves(ints x) { return CONVERT(x, halves); }
INLINE bytes to_bytes(ints x) { return CONVERT(to_halves(x), bytes); }
#endif

#if LANES > 4
INLINE ints load(const signed char* p) { return X86_LOAD(ints, "vpmovsxbd", signed char, p); }
INLINE ints load(const short* p) { return X86_LOAD(ints, "vpmovsxwd", short, p); }
#elif defined(__aarch64__)
INLINE ints load(const signed char* p) { return ARM(ints, "sxtl %0.8h, %1.8b\n\tsxtl %0.4s, %0.4h", read<float>(p)); }
INLINE ints load(const short* p) { return ARM(ints, "sxtl %0.4s, %1.4h", read<halves>(p)); }
#else
typedef VECTOR(short, LANES) shorts;
INLINE ints load(const signed char* p) { return CONVERT(CONVERT(read<bytes>(p), shorts), ints); }
INLINE ints load(const short* p) { return CONVERT(read<shorts>(p), ints); }
#endif
INLINE ints load(const bool* p) { return load((const signed char*)p) != 0; }
INLINE ints load(const int* p) { return read<ints>(p); }
INLINE halves load(const f16* p) { return read<halves>(p); }
INLINE floats load(const float* p) { return read<floats>(p); }
INLINE doubles load(const double* p) { return {read<half_doubles>(p), read<half_doubles>(p + LANES / 2)}; }
INLINE longs load(const i64* p) { return {read<half_longs>(p), read<half_longs>(p + LANES / 2)}; }

INLINE void store(signed char* p, ints x) { write(p, to_bytes(x)); }
INLINE void store(short* p, ints x) { write(p, to_halves(x)); }
INLINE void store(bool* p, ints x) { write(p, to_bytes(x & 1)); }
INLINE void store(int* p, ints x) { write(p, x); }
INLINE void store(f16* p, halves x) { write(p, x); }
INLINE void store(float* p, floats x) { write(p, x); }
INLINE void store(double* p, doubles x) { write(p, x.low), write(p + LANES / 2, x.high); }
INLINE void store(i64* p, longs x) { write(p, x.low), write(p + LANES / 2, x.high); }

// Each lane takes the 32 bits that hold its code, and shifts that to the top and back.
#if LANES == 16
INLINE ints words_of(const pair* p) {
    ints x = splat(read<int>(p));
    asm("vpbroadcastd %1, %0%{%2%}" : "+v"(x) : "m"(*(const int*)(p + 4)), "Yk"((u16)0xFF00));
    return x;
}
#else
INLINE ints words_of(const pair* p) { return splat(LANES == 8 ? read<int>(p) : read<u16>(p)); }
#endif
INLINE ints load(const pair* p) { return words_of(p) << (28 - (LANE_NUMBERS & 7) * 4) >> 28; }

// Two lanes are one 64-bit number, whose low byte gets both codes.
INLINE void store(pair* p, ints x) {
    const half_longs both = bits<half_longs>(x);
    const half_longs joined = (both & 15) | (bits<half_longs>(bits<half_unsigned_longs>(both) >> 28) & ~15);
#if LANES == 16
    asm("vpmovqb %1, %0" : "=m"(*(pair(*)[8])p) : "v"(joined));
#elif LANES == 8
    ints low = bits<ints>(joined);
    asm("vpshufb %1, %0, %0" : "+x"(low) : "x"(ints{-0xF800, -1, -1, -1, 0x0800FFFF, -1, -1, -1}));
    write(p, low[0] | low[4]);
#else
    p[0] = pair(joined[0] & 255), p[1] = pair(joined[1] & 255);
#endif
}
