/* Compiles the loops once for each instruction set, and picks among them at run time. */
#include "kernels.h"

#include <math.h>

#include "narrowing.h"

/* The compiler cannot see that an in-place loop is safe to vectorize. */
#if defined(__clang__)
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#elif defined(__GNUC__)
#define INDEPENDENT _Pragma("GCC ivdep")
#elif defined(_MSC_VER)
#define INDEPENDENT __pragma(loop(ivdep))
#else
#define INDEPENDENT
#endif

/* A loop goes through MOST_STREAMS parts of a long run side by side. On a Zen 3, with AVX2, one
 * stream leaves a fifth of the memory's speed unused. On a Zen 5, with AVX-512, four streams do.
 * `i` is where each block starts, and IN_BLOCKS is how many entries the blocks cover. */
#define STREAMS (n < 32768 ? 1 : MOST_STREAMS)
#define IN_BLOCKS(block) (n & ~(size_t)(STREAMS * (block) - 1))
#define FOR_BLOCKS(block)                                                                     \
    for (size_t end = IN_BLOCKS(block), gap = end / STREAMS, at = 0; at < gap; at += (block)) \
        for (size_t i = at; i < end; i += gap)

/* The hardware prefetches a single stream too late. Several are only slowed by this. */
static inline void fetch_ahead(const void *block, size_t bytes, size_t streams) {
#ifdef __GNUC__
    for (size_t offset = 0; streams == 1 && offset < bytes; offset += 64)
        __builtin_prefetch((const void *)((uintptr_t)block + offset + 2048), 0, 2);
#endif
    (void)block, (void)bytes, (void)streams;
}

/* Entries in a tile, which is one block of codes, and how many tiles ahead the interpreter prefetches.
 * It does so only if FETCHES_TILES, since a Zen 3 is a tenth faster without. */
#define TILE CODE_BLOCK
#define TILES_AHEAD 4

static inline void fetch_tile(const char *tile, size_t bytes) {
#ifdef __GNUC__
    for (size_t offset = 0; offset < bytes; offset += 64)
        __builtin_prefetch((const void *)((uintptr_t)tile + TILES_AHEAD * bytes + offset));
#endif
    (void)tile, (void)bytes;
}

/* Entries that go between narrow integers and wide ones together. */
#define CHUNK 32

/* So that a full tile gets loops of a known length. */
#ifdef __GNUC__
#define ALWAYS_INLINE inline __attribute__((always_inline))
#else
#define ALWAYS_INLINE inline
#endif

/* Separate running sums let the compiler vectorize a sum without reordering it. */
#define LANES 32

static inline double sum_lanes(const double *lanes) {
    double eight[8];
    for (size_t j = 0; j < 8; j++) eight[j] = (lanes[j] + lanes[j + 8]) + (lanes[j + 16] + lanes[j + 24]);
    return ((eight[0] + eight[4]) + (eight[2] + eight[6])) + ((eight[1] + eight[5]) + (eight[3] + eight[7]));
}

AnyFunction borrowed_functions[2][2][BORROWED_COUNT];

#define PASTE(a, b, c) a##_##b##_##c
#define JOIN(a, b, c) PASTE(a, b, c)

#define ISA baseline
#define MOST_STREAMS 4
#define TARGET
#define FETCHES_TILES 0
#include "each_format.inc"

#if defined(__x86_64__) && defined(__GNUC__) && !defined(_MSC_VER)
#define WIDE_X86
#include <immintrin.h>

#define ISA avx2
#define MOST_STREAMS 4
#define TARGET __attribute__((target("avx2,fma")))
#define PACKS_BY_HAND
#define VECTOR_BYTES 32
#define FETCHES_TILES 0
#include "each_format.inc"

#define ISA avx512
#define MOST_STREAMS 1
#define TARGET __attribute__((target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")))
#define VECTOR_BYTES 64
#define FETCHES_TILES 1
#include "each_format.inc"

#include "f16c.inc"
#endif

const Kernels *kernels = kernels_for_baseline;

const char *choose_kernels(const char *widest) {
#ifdef WIDE_X86
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    int avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                 __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    /* Every CPU with AVX2 has F16C. */
    kernels_for_avx2[F16].squares = kernels_for_avx512[F16].squares = squares_f16c;
    kernels_for_avx2[F16].scale = kernels_for_avx512[F16].scale = scale_f16c;
    if (avx2 && avx512 && (!widest || !strcmp(widest, "avx512"))) {
        kernels = kernels_for_avx512;
        return "avx512";
    }
    if (avx2 && (!widest || strcmp(widest, "baseline"))) {
        kernels = kernels_for_avx2;
        return "avx2";
    }
#endif
    (void)widest;
    kernels = kernels_for_baseline;
    return "baseline";
}
