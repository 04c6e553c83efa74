#ifdef _OPENMP
extern "C" int has_threads() { return 1; }
#else
extern "C" int has_threads() { return 0; }
#endif

// Each job is a FoldJob.
extern "C" void fold(const i64* jobs, i64 first, i64 end, i64 threads) {
    #pragma omp parallel for num_threads(threads) schedule(dynamic, (end - first) / 64 + 1) if(threads > 1)
    for (i64 i = first; i < end; i++) {
        const i64 *job = jobs + 7 * i, depth = job[2], inner = job[3], is_max = job[6];
        for (i64 j = job[4], width; j < job[5]; j += width) {
            const double* partials = (const double*)job[0] + (j / inner * depth * inner + j % inner);
            double* totals = (double*)job[1] + j;
            width = least(job[5] - j, inner - j % inner);
            for (i64 c = 0; c < width; c++) totals[c] = is_max ? -__builtin_inf() : 0;
            for (i64 k = 0; k < depth; k++, partials += inner) {
                #pragma omp simd
                for (i64 c = 0; c < width; c++)
                    totals[c] = is_max ? greatest(totals[c], partials[c]) : totals[c] + partials[c];
            }
        }
    }
}
