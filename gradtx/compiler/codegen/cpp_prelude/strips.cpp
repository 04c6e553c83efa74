// Brings a strip of a row to the loops that take it a vector at a time.

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }

// A strip that ends within a vector is worked on in a buffer, so that one copy of each loop serves.
template <class T> static __attribute__((noinline, cold)) T* copied(T* to, const T* from, int count) {
    return (T*)__builtin_memcpy(to, from, count * sizeof(T));
}

// The processor's own prefetching stops at each page, and falls behind a loop that does much arithmetic.
template <int count, bool is_written, class T> INLINE void prefetch(const T* p) {
    #pragma GCC unroll 16
    for (int at = 0; at < count * (int)sizeof(T); at += 64) __builtin_prefetch((const char*)p + at, is_written);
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
        for (int first = 0; first < S; first += 4) {
            const int k = least(first, S - 4);
            octet x[4];
            for (int i = 0; i < 4; i++) {
                const T* run = runs + (j + i) * S + k;
                x[i] = SHUFFLE(*(const quad*)run, *(const quad*)(run + 4 * S), 0, 1, 2, 3, 4, 5, 6, 7);
            }
            transpose(x);
            for (int i = 0; i < 4; i++) *(octet*)&arrays[k + i][j] = x[i];
        }
#endif
    for (i64 i = j; i < count; i++)
        for (int k = 0; k < S; k++) arrays[k][i] = runs[i * S + k];
}
template <class T, int S, int N> static void join(T* runs, const T (&arrays)[S][N], int count) {
    int j = 0;
#ifdef HAS_SHUFFLES
    for (; sizeof(T) == 4 && S >= 4 && j + 8 <= count; j += 8)
        for (int first = 0; first < S; first += 4) {
            const int k = least(first, S - 4);
            octet x[4];
            for (int i = 0; i < 4; i++) x[i] = *(const octet*)&arrays[k + i][j];
            transpose(x);
            for (int i = 0; i < 4; i++) {
                T* run = runs + (j + i) * S + k;
                *(quad*)run = SHUFFLE(x[i], x[i], 0, 1, 2, 3), *(quad*)(run + 4 * S) = SHUFFLE(x[i], x[i], 4, 5, 6, 7);
            }
        }
#endif
    for (i64 i = j; i < count; i++)
        for (int k = 0; k < S; k++) runs[i * S + k] = arrays[k][i];
}
