/* fp16's two hot loops with x86's conversion instructions, which compilers do not pick themselves. */
#include <immintrin.h>

#define F16C __attribute__((target("avx2,fma,f16c")))

F16C static inline __m256 load_f16(const uint16_t *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
}

F16C static double squares_f16c(const void *in, size_t n) {
    const uint16_t *x = in;
    __m256d total = _mm256_setzero_pd();
    size_t i = 0;
    for (; i + 64 <= n; i += 64) {
        __m256 run = _mm256_setzero_ps();
        for (size_t j = i; j < i + 64; j += 8) run = _mm256_fmadd_ps(load_f16(x + j), load_f16(x + j), run);
        total = _mm256_add_pd(total, _mm256_add_pd(_mm256_cvtps_pd(_mm256_castps256_ps128(run)),
                                                   _mm256_cvtps_pd(_mm256_extractf128_ps(run, 1))));
    }
    return total[0] + total[1] + total[2] + total[3] + (i < n ? squares_f16_avx2(x + i, n - i) : 0);
}

F16C static void scale_f16c(void *out, const void *in, size_t n, double first, double second) {
    const uint16_t *x = in;
    uint16_t *y = out;
    const __m256 a = _mm256_set1_ps((float)first), b = _mm256_set1_ps((float)second);
    size_t i = 0;
    for (; i + 8 <= n; i += 8) {
        __m256 scaled = _mm256_mul_ps(_mm256_mul_ps(load_f16(x + i), a), b);
        _mm_storeu_si128((__m128i *)(y + i), _mm256_cvtps_ph(scaled, _MM_FROUND_TO_NEAREST_INT));
    }
    scale_f16_avx2(y + i, x + i, n - i, first, second);
}
