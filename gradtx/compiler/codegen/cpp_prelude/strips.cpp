// Brings a strip of a row to the loops that take it a vector at a time.

#define UNROLLED _Pragma("GCC unroll 32")
INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }

// A strip that ends within a vector is worked on in a buffer, so that one copy of each loop serves.
#if LANES == 16
INLINE i64 first_bytes(int count) { return count < 64 ? (1ULL << count) - 1 : -1; }
template <class T> INLINE T* copy_in(T* buffer, const T* from, int count) {
    for (int at = 0, size = count * sizeof(T); at < size; at += 64) {
        const auto& source = *(const ints*)((const char*)from + at);
        asm("vmovdqu8 %1, %0%{%2%}%{z%}" : "=v"(*(ints*)((char*)buffer + at)) : "m"(source), "Yk"(first_bytes(size - at)));
    }
    return buffer;
}
template <class T> INLINE void copy_out(T* to, const T* buffer, int count) {
    for (int at = 0, size = count * sizeof(T); at < size; at += 64) {
        const ints part = read<ints>((const char*)buffer + at);
        asm("vmovdqu8 %1, %0%{%2%}" : "+m"(*(ints*)((char*)to + at)) : "v"(part), "Yk"(first_bytes(size - at)));
    }
}
#else
template <class T> INLINE T* copy_in(T* buffer, const T* from, int count) {
    return (T*)__builtin_memcpy(buffer, from, count * sizeof(T));
}
template <class T> INLINE void copy_out(T* to, const T* buffer, int count) { copy_in<T>(to, buffer, count); }
#endif
// For packed codes `count` is that of the codes. The one that fills up an odd row must be zero.
INLINE pair* copy_in(pair* buffer, const pair* from, int count) { return copy_in<pair>(buffer, from, (count + 1) / 2); }
INLINE void copy_out(pair* to, pair* buffer, int count) {
    if (count % 2) buffer[count / 2] = pair(buffer[count / 2] & 15);
    copy_out<pair>(to, buffer, (count + 1) / 2);
}

// The processor's own prefetching stops at each page, and falls behind a loop that does much arithmetic.
// These go to the second cache, since prefetches into the first slow a loop that is bound by memory.
template <int count, class T> INLINE void prefetch(const T* p) {
    UNROLLED for (int at = 0; at < count * (int)sizeof(T); at += 64) __builtin_prefetch((const char*)p + at, 0, 2);
}

// Compilers vectorise few strides. So `count` runs of S elements are split into S arrays, and joined again.
#if defined(__AVX__) && __has_builtin(__builtin_shufflevector)
#define HAS_SHUFFLES
#define SHUFFLE __builtin_shufflevector
typedef VECTOR(float, 8) octet;
typedef float quad __attribute__((vector_size(16), aligned(4)));
// Two 4 x 4 matrices, side by side.
INLINE void transpose(octet* x) {
    const octet a = SHUFFLE(x[0], x[1], 0, 8, 1, 9, 4, 12, 5, 13), b = SHUFFLE(x[0], x[1], 2, 10, 3, 11, 6, 14, 7, 15);
    const octet c = SHUFFLE(x[2], x[3], 0, 8, 1, 9, 4, 12, 5, 13), d = SHUFFLE(x[2], x[3], 2, 10, 3, 11, 6, 14, 7, 15);
    x[0] = SHUFFLE(a, c, 0, 1, 8, 9, 4, 5, 12, 13), x[1] = SHUFFLE(a, c, 2, 3, 10, 11, 6, 7, 14, 15);
    x[2] = SHUFFLE(b, d, 0, 1, 8, 9, 4, 5, 12, 13), x[3] = SHUFFLE(b, d, 2, 3, 10, 11, 6, 7, 14, 15);
}
#endif
template <class T, int S, int N> static void split(const T* runs, T (&arrays)[S][N], int count) {
    int j = 0;
#ifdef HAS_SHUFFLES
    for (; sizeof(T) == 4 && S >= 4 && j + 8 <= count; j += 8)
        UNROLLED for (int first = 0; first < S; first += 4) {
            const int k = least(first, S - 4);
            octet x[4];
            UNROLLED for (int i = 0; i < 4; i++) {
                const T* run = runs + (j + i) * S + k;
                x[i] = SHUFFLE(*(const quad*)run, *(const quad*)(run + 4 * S), 0, 1, 2, 3, 4, 5, 6, 7);
            }
            transpose(x);
            UNROLLED for (int i = 0; i < 4; i++) *(octet*)&arrays[k + i][j] = x[i];
        }
#endif
    #pragma omp simd
    for (i64 i = j; i < count; i++)
        UNROLLED for (int k = 0; k < S; k++) arrays[k][i] = runs[i * S + k];
}
template <class T, int S, int N> static void join(T* runs, const T (&arrays)[S][N], int count) {
    int j = 0;
#ifdef HAS_SHUFFLES
    for (; sizeof(T) == 4 && S >= 4 && j + 8 <= count; j += 8)
        UNROLLED for (int first = 0; first < S; first += 4) {
            const int k = least(first, S - 4);
            octet x[4];
            UNROLLED for (int i = 0; i < 4; i++) x[i] = *(const octet*)&arrays[k + i][j];
            transpose(x);
            UNROLLED for (int i = 0; i < 4; i++) {
                T* run = runs + (j + i) * S + k;
                *(quad*)run = SHUFFLE(x[i], x[i], 0, 1, 2, 3), *(quad*)(run + 4 * S) = SHUFFLE(x[i], x[i], 4, 5, 6, 7);
            }
        }
#endif
    #pragma omp simd
    for (i64 i = j; i < count; i++)
        UNROLLED for (int k = 0; k < S; k++) runs[i * S + k] = arrays[k][i];
}
