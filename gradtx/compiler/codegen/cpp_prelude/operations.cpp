// The operations of `ir/operations.py`, for single numbers and for vectors.

#define ARITHMETIC(Pair, symbol) \
    INLINE Pair operator symbol(Pair a, Pair b) { return {a.low symbol b.low, a.high symbol b.high}; }
#define COMPARISON(Pair, symbol) \
    INLINE ints operator symbol(Pair a, Pair b) { \
        return to_ints(longs{(half_longs)(a.low symbol b.low), (half_longs)(a.high symbol b.high)}); \
    }
#define WITH_A_NUMBER(symbol) \
    ARITHMETIC(longs, symbol) \
    INLINE longs operator symbol(longs a, int b) { return {a.low symbol b, a.high symbol b}; }
#define FOR_PAIRS(Pair) \
    ARITHMETIC(Pair, +) ARITHMETIC(Pair, -) ARITHMETIC(Pair, *) ARITHMETIC(Pair, /) \
    COMPARISON(Pair, <) COMPARISON(Pair, <=) COMPARISON(Pair, ==) COMPARISON(Pair, !=) \
    INLINE Pair operator-(Pair a) { return {-a.low, -a.high}; } \
    INLINE Pair maximum(Pair a, Pair b) { return {maximum(a.low, b.low), maximum(a.high, b.high)}; } \
    INLINE Pair minimum(Pair a, Pair b) { return {minimum(a.low, b.low), minimum(a.high, b.high)}; } \
    INLINE Pair select(ints condition, Pair a, Pair b) { \
        const longs wide = to_longs(condition); \
        return {wide.low < 0 ? a.low : b.low, wide.high < 0 ? a.high : b.high}; \
    }

template <class T> INLINE T maximum(T a, T b) { return a < b ? b : a; }
template <class T> INLINE T minimum(T a, T b) { return b < a ? b : a; }
#if LANES > 4
#define X86_BINARY(text, a, b) \
    ({ floats y; asm(text " %1, %2, %0" : "=" X86_REGISTER(y) : X86_REGISTER(a), X86_REGISTER(b)); y; })
INLINE floats maximum(floats a, floats b) { return X86_BINARY("vmaxps", a, b); }
INLINE floats minimum(floats a, floats b) { return X86_BINARY("vminps", a, b); }
#endif
template <class T> INLINE T select(bool condition, T a, T b) { return condition ? a : b; }
INLINE floats select(ints condition, floats a, floats b) { return condition ? a : b; }
INLINE ints select(ints condition, ints a, ints b) { return condition ? a : b; }
INLINE halves select(ints condition, halves a, halves b) { return to_halves(condition) != 0 ? a : b; }
FOR_PAIRS(doubles)
FOR_PAIRS(longs)
WITH_A_NUMBER(&) WITH_A_NUMBER(|) WITH_A_NUMBER(^) WITH_A_NUMBER(<<) WITH_A_NUMBER(>>)

template <class T> INLINE T sum(T a, T b) { return a + b; }
// Unlike `maximum`, it keeps a NaN on either side.
template <class T> INLINE T greatest(T a, T b) { return select((a < b) | (b != b), b, a); }

INLINE int shift_in_zeros(int x, int count) { return (unsigned)x >> count; }
INLINE ints shift_in_zeros(ints x, int count) { return (ints)((unsigneds)x >> count); }

template <class T> INLINE T quotient(T a, T b) { return a / (b == 0 || b == -1 ? T(1) : b); }
INLINE ints quotient(ints a, ints b) { return a / select((b == 0) | (b == -1), splat(1), b); }
INLINE longs quotient(longs a, longs b) { return a / select((b == splat(0LL)) | (b == splat(-1LL)), splat(1LL), b); }

#define FOR_NUMBERS(name) \
    INLINE float name(float x) { return __builtin_##name##f(x); } \
    INLINE double name(double x) { return __builtin_##name(x); }
#define FOR_VECTORS(name, of_floats, of_doubles) \
    FOR_NUMBERS(name) \
    INLINE floats name(floats x) { return of_floats; } \
    INLINE half_doubles name(half_doubles x) { return of_doubles; } \
    INLINE doubles name(doubles x) { return {name(x.low), name(x.high)}; }
template <class T, T (*function)(T), class V> static __attribute__((noinline)) V each_lane(V x) {
    for (unsigned i = 0; i < sizeof(V) / sizeof(T); i++) x[i] = function(x[i]);
    return x;
}
#define LANE_BY_LANE(name) FOR_VECTORS(name, (each_lane<float, name>(x)), (each_lane<double, name>(x)))

LANE_BY_LANE(exp) LANE_BY_LANE(exp2) LANE_BY_LANE(log) LANE_BY_LANE(log2)
LANE_BY_LANE(sin) LANE_BY_LANE(cos) LANE_BY_LANE(erf)
FOR_VECTORS(fabs, (floats)((ints)x & 0x7FFFFFFF), (half_doubles)((half_longs)x & 0x7FFFFFFFFFFFFFFFLL))
#if LANES > 4
FOR_VECTORS(sqrt, X86(floats, "vsqrtps %1, %0", x), X86(half_doubles, "vsqrtpd %1, %0", x))
#if LANES == 16
FOR_VECTORS(floor, X86(floats, "vrndscaleps $9, %1, %0", x), X86(half_doubles, "vrndscalepd $9, %1, %0", x))
#else
FOR_VECTORS(floor, X86(floats, "vroundps $9, %1, %0", x), X86(half_doubles, "vroundpd $9, %1, %0", x))
#endif
#elif defined(__aarch64__)
FOR_VECTORS(sqrt, ARM(floats, "fsqrt %0.4s, %1.4s", x), ARM(half_doubles, "fsqrt %0.2d, %1.2d", x))
FOR_VECTORS(floor, ARM(floats, "frintm %0.4s, %1.4s", x), ARM(half_doubles, "frintm %0.2d, %1.2d", x))
#else
LANE_BY_LANE(sqrt) LANE_BY_LANE(floor)
#endif

// x86 has an instruction that rounds to bfloat16, but it takes denormals for zero.
template <class Floats, class Ints> INLINE Ints rounded_to_bf16(Floats x) {
    const Ints u = bits<Ints>(x);
    return select(x != x, 0x7FC00000 - Ints{}, u + 0x7FFF + (u >> 16 & 1)) >> 16;
}
INLINE int to_bf16(float x) { return rounded_to_bf16<float, int>(x); }
INLINE ints to_bf16(floats x) { return rounded_to_bf16<floats, ints>(x); }
INLINE float from_bf16(int h) { return bits<float>((unsigned)h << 16); }
INLINE floats from_bf16(ints h) { return (floats)((unsigneds)h << 16); }

#if LANES > 4
INLINE floats from_f16(halves h) { return X86(floats, "vcvtph2ps %1, %0", h); }
INLINE halves to_f16(floats x) { return X86(halves, "vcvtps2ph $0, %1, %0", x); }
#elif defined(__aarch64__)
INLINE floats from_f16(halves h) { return ARM(floats, "fcvtl %0.4s, %1.4h", h); }
INLINE halves to_f16(floats x) { return ARM(halves, "fcvtn %0.4h, %1.4s", x); }
#else
INLINE floats from_f16(halves half) {
    const ints h = to_ints(half), size = h & 0x7FFF;
    const ints normal = (size << 13) + select(size >= 0x7C00, splat(224 << 23), splat(112 << 23));
    return (floats)(select(size < 0x400, (ints)(to_floats(size) * 0x1p-24f), normal) | (h & 0x8000) << 16);
}
INLINE halves to_f16(floats x) {
    const ints size = (ints)x & 0x7FFFFFFF, normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    ints half = select(size < 113 << 23, (ints)((floats)size + 0.5f) - 0x3F000000, normal);
    half = select(size >= 143 << 23, splat(0x7C00), half);
    return to_halves(select(size > 0x7F800000, splat(0x7E00), half) | ((ints)x >> 16 & 0x8000));
}
#endif
INLINE float from_f16(f16 h) { return from_f16(splat(h))[0]; }
INLINE f16 to_f16(float x) { return (f16)to_f16(splat(x))[0]; }

// The sign of a narrower integer, spread over the lane that holds it.
template <int width> INLINE ints extended(ints x) { return (ints)((unsigneds)x << (32 - width)) >> (32 - width); }

// Each of these leaves its result in every lane.
template <int distance, class V> INLINE V swapped(V x) {
#ifdef __clang__
    V y;
    for (unsigned i = 0; i < sizeof x / sizeof x[0]; i++) y[i] = x[i ^ distance];
    return y;
#else
    return (V)__builtin_shuffle((ints)x, LANE_NUMBERS ^ int(distance * sizeof x[0] / 4));
#endif
}
#define ACROSS_LANES(name, combined) \
    template <int distance, class V> INLINE V name##_from(V a) { \
        if constexpr (distance == 0) return a; \
        else { const V b = swapped<distance>(a); return name##_from<distance / 2>(V(combined)); } \
    } \
    INLINE ints name(ints x) { return name##_from<LANES / 2>(x); } \
    INLINE floats name(floats x) { return name##_from<LANES / 2>(x); } \
    template <class Pair> INLINE Pair name(Pair x) { \
        const auto a = x.low, b = x.high, all = name##_from<LANES / 4>(decltype(x.low)(combined)); \
        return {all, all}; \
    }
ACROSS_LANES(sum_of_lanes, a + b)
ACROSS_LANES(maximum_of_lanes, maximum(a, b))
ACROSS_LANES(greatest_of_lanes, ((a < b) | (b != b)) ? b : a)

template <class V> INLINE auto first_lane(V x) { return x[0]; }
INLINE f16 first_lane(halves x) { return (f16)x[0]; }
INLINE double first_lane(doubles x) { return x.low[0]; }
INLINE i64 first_lane(longs x) { return x.low[0]; }
