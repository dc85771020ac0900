/* Compiles the loops once for each instruction set, and picks among them at run time. */
#include "kernels.h"

#include <math.h>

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

/* Hardware prefetchers stop at page borders, and one stream cannot keep the memory busy. So while a
 * loop goes through four pages in order, this asks for the next four side by side. */
static inline void fetch_ahead(const void *block, size_t bytes) {
#ifdef __GNUC__
    const uintptr_t line = 64, page = 4096, pages = 4, span = pages * page;
    for (size_t offset = 0; offset < bytes; offset += line) {
        uintptr_t address = (uintptr_t)block + offset, index = address % span / line;
        uintptr_t next = address - address % span + span;
        __builtin_prefetch((const void *)(next + index % pages * page + index / pages * line), 0, 2);
    }
#endif
    (void)block, (void)bytes;
}

/* Separate running sums fix the order of additions, whatever the width of the vectors. */
#define LANES 32

static inline double sum_lanes(const double *lanes) {
    double eight[8], total = 0;
    for (size_t j = 0; j < 8; j++) eight[j] = (lanes[j] + lanes[j + 8]) + (lanes[j + 16] + lanes[j + 24]);
    for (size_t j = 0; j < 4; j++) total += eight[j] + eight[j + 4];
    return total;
}

#define PASTE(a, b, c) a##_##b##_##c
#define JOIN(a, b, c) PASTE(a, b, c)

#define ISA baseline
#define TARGET
#include "each_format.inc"

#if defined(__x86_64__) && defined(__GNUC__) && !defined(_MSC_VER)
#define WIDE_X86

#define ISA avx2
#define TARGET __attribute__((target("avx2,fma")))
#include "each_format.inc"

#define ISA avx512
#define TARGET __attribute__((target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")))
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
