"""The C++ that every library of kernels starts with. It includes no header, which keeps a build near a second."""

PRELUDE = """\
typedef long long i64;
typedef unsigned short u16;
#define INLINE static inline __attribute__((always_inline))
template <class To, class From> INLINE To bits(From x) { To y; __builtin_memcpy(&y, &x, sizeof y); return y; }
INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE double greatest(double a, double b) { return (a < b) | (b != b) ? b : a; }

// x86 has an instruction that rounds to bfloat16, but it takes denormals for zero.
INLINE float from_bf16(int h) { return bits<float>((unsigned)h << 16); }
INLINE int to_bf16(float x) {
    unsigned u = bits<unsigned>(x);
    return x != x ? 0x7FC0 : (u + 0x7FFF + (u >> 16 & 1)) >> 16;
}

#ifdef __aarch64__
INLINE float from_f16(int h) { return bits<__fp16>((u16)h); }
INLINE int to_f16(float x) { return bits<u16>((__fp16)x); }
#else
INLINE float from_f16(int h) {
    int size = h & 0x7FFF;
    int normal = (size << 13) + (size >= 0x7C00 ? 224 << 23 : 112 << 23);
    int subnormal = bits<int>(size * 0x1p-24f);
    return bits<float>((size < 0x400 ? subnormal : normal) | (unsigned)(h & 0x8000) << 16);
}
INLINE int to_f16(float x) {
    int u = bits<int>(x), size = u & 0x7FFFFFFF;
    int normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    int subnormal = bits<int>(bits<float>(size) + 0.5f) - 0x3F000000;
    int half = size < 113 << 23 ? subnormal : normal;
    half = size >= 143 << 23 ? 0x7C00 : half;
    return (size > 0x7F800000 ? 0x7E00 : half) | (u >> 16 & 0x8000);
}
#endif

// Compilers do not vectorise x86's float16 instructions, so they convert whole strips, between a kernel's loops.
typedef float floats __attribute__((vector_size(32)));
typedef short halves __attribute__((vector_size(16)));
INLINE void from_f16(const u16* from, float* to, int count) {
    int j = 0;
#ifdef __F16C__
    for (; j + 8 <= count; j += 8) {
        halves h;
        __builtin_memcpy(&h, from + j, sizeof h);
#if __has_builtin(__builtin_ia32_vcvtph2ps256)
        const floats x = __builtin_ia32_vcvtph2ps256(h);
#else
        const floats x = __builtin_convertvector((__fp16 __attribute__((vector_size(16))))h, floats);
#endif
        __builtin_memcpy(to + j, &x, sizeof x);
    }
#endif
    for (; j < count; j++) to[j] = from_f16(from[j]);
}
INLINE void to_f16(const float* from, u16* to, int count) {
    int j = 0;
#ifdef __F16C__
    for (; j + 8 <= count; j += 8) {
        floats x;
        __builtin_memcpy(&x, from + j, sizeof x);
        const halves h = __builtin_ia32_vcvtps2ph256(x, 0);
        __builtin_memcpy(to + j, &h, sizeof h);
    }
#endif
    for (; j < count; j++) to[j] = to_f16(from[j]);
}

// Compilers vectorise few strides. So `count` runs of S elements are split into S arrays, and joined again.
#if defined(__AVX__) && __has_builtin(__builtin_shufflevector)
#define HAS_SHUFFLES
#define SHUFFLE __builtin_shufflevector
typedef float quad __attribute__((vector_size(16), aligned(4)));
// Two 4 x 4 matrices, side by side.
INLINE void transpose(floats* x) {
    const floats a = SHUFFLE(x[0], x[1], 0, 8, 1, 9, 4, 12, 5, 13), b = SHUFFLE(x[0], x[1], 2, 10, 3, 11, 6, 14, 7, 15);
    const floats c = SHUFFLE(x[2], x[3], 0, 8, 1, 9, 4, 12, 5, 13), d = SHUFFLE(x[2], x[3], 2, 10, 3, 11, 6, 14, 7, 15);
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
            floats x[4];
            for (int i = 0; i < 4; i++) {
                const T* run = runs + (j + i) * S + k;
                x[i] = SHUFFLE(*(const quad*)run, *(const quad*)(run + 4 * S), 0, 1, 2, 3, 4, 5, 6, 7);
            }
            transpose(x);
            for (int i = 0; i < 4; i++) *(floats*)&arrays[k + i][j] = x[i];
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
            floats x[4];
            for (int i = 0; i < 4; i++) x[i] = *(const floats*)&arrays[k + i][j];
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

#ifdef _OPENMP
extern "C" int has_threads() { return 1; }
#else
extern "C" int has_threads() { return 0; }
#endif

// Each job is a FoldJob.
extern "C" void fold(const i64* jobs, i64 count, i64 threads) {
    #pragma omp parallel for num_threads(threads) schedule(dynamic, count / 64 + 1) if(threads > 1)
    for (i64 i = 0; i < count; i++) {
        const i64 *job = jobs + 7 * i, depth = job[2], inner = job[3], is_max = job[6];
        for (i64 j = job[4], width; j < job[5]; j += width) {
            const double* partials = (const double*)job[0] + (j / inner * depth * inner + j % inner);
            double* totals = (double*)job[1] + j;
            width = least(job[5] - j, inner - j % inner);
            for (i64 c = 0; c < width; c++) totals[c] = is_max ? -__builtin_inf() : 0;
            for (i64 k = 0; k < depth; k++, partials += inner)
                for (i64 c = 0; c < width; c++)
                    totals[c] = is_max ? greatest(totals[c], partials[c]) : totals[c] + partials[c];
        }
    }
}
"""
