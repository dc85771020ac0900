/* A chunk of narrow integers to and from 32 bits each, for the current ISA.
 *
 * Left to itself on AVX2, a compiler crosses the halves of a register at every halving of the width,
 * and that takes longer than the arithmetic in between. */

TARGET static ALWAYS_INLINE void JOIN(unpack, chunk, ISA)(int32_t *wide, const void *narrow, size_t size, size_t n) {
#ifdef PACKS_BY_HAND
    if (n == CHUNK) {
        for (size_t i = 0; i < CHUNK; i += 8) {
            const __m128i *from = (const void *)((const char *)narrow + i * size);
            _mm256_storeu_si256((void *)(wide + i), size == 1 ? _mm256_cvtepu8_epi32(_mm_loadl_epi64(from))
                                                              : _mm256_cvtepu16_epi32(_mm_loadu_si128(from)));
        }
        return;
    }
#endif
    for (size_t i = 0; i < n; i++) wide[i] = size == 1 ? ((const uint8_t *)narrow)[i] : half_at(narrow, i);
}

/* Each of the wide ones must fit in `size` bytes, without a sign. */
TARGET static ALWAYS_INLINE void JOIN(pack, chunk, ISA)(void *narrow, const int32_t *wide, size_t size, size_t n) {
#ifdef PACKS_BY_HAND
    if (n == CHUNK) {
#define EIGHT(k) _mm256_loadu_si256((const void *)(wide + 8 * (k)))
        const __m256i first = _mm256_packus_epi32(EIGHT(0), EIGHT(1)), second = _mm256_packus_epi32(EIGHT(2), EIGHT(3));
#undef EIGHT
        if (size == 1) {
            const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
            _mm256_storeu_si256(narrow, _mm256_permutevar8x32_epi32(_mm256_packus_epi16(first, second), order));
        } else {
            _mm256_storeu_si256(narrow, _mm256_permute4x64_epi64(first, 0xd8));
            _mm256_storeu_si256((__m256i *)narrow + 1, _mm256_permute4x64_epi64(second, 0xd8));
        }
        return;
    }
#endif
    for (size_t i = 0; size == 1 && i < n; i++) ((uint8_t *)narrow)[i] = (uint8_t)wide[i];
    for (size_t i = 0; size == 2 && i < n; i++) ((uint16_t *)narrow)[i] = (uint16_t)wide[i];
}
