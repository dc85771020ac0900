/* The instructions that take one run of adjacent entries at once, and the joining of norms. */
#include <math.h>
#include <stdlib.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "kernels.h"

void expect_writes(char *data, size_t bytes) {
#ifdef MADV_HUGEPAGE
    const uintptr_t huge = (uintptr_t)1 << 21;
    const uintptr_t begin = ((uintptr_t)data + huge - 1) & ~(huge - 1), end = ((uintptr_t)data + bytes) & ~(huge - 1);
    if (begin < end) madvise((void *)begin, end - begin, MADV_HUGEPAGE);
#endif
    (void)data, (void)bytes;
}

/* Norms */

Norm norm_of_run(Format format, const void *in, size_t n, double p) {
    const Kernels *kernel = &kernels[format];
    if (p == 2 || p == 1) {
        double total = (p == 2 ? kernel->squares : kernel->absolutes)(in, n);
        /* Only float64 entries can leave the range of a float64 sum. */
        if (total < 1e200 && (total > 1e-200 || format != F64)) return (Norm){total > 0, total};
    }
    double peak = kernel->peak(in, n);
    int summable = peak > 0 && isfinite(peak) && isfinite(p);
    return (Norm){peak, summable ? kernel->powers(in, n, peak, p) : 1};
}

Norm join_norms(Norm a, Norm b, double p) {
    if (a.magnitude == b.magnitude) return isinf(p) ? a : (Norm){a.magnitude, a.total + b.total};
    Norm large = a.magnitude > b.magnitude || isnan(a.magnitude) ? a : b;
    Norm small = a.magnitude > b.magnitude ? b : a;
    if (isfinite(large.magnitude) && isfinite(p) && small.magnitude > 0)
        large.total += small.total * pow(small.magnitude / large.magnitude, p);
    return large;
}

void report_norm(Norm norm, double p, double *magnitude, double *total) {
    if (norm.magnitude == 1 && (p == 2 || p == 1))
        norm = (Norm){p == 2 ? sqrt(norm.total) : norm.total, 1};
    *magnitude = norm.magnitude;
    *total = norm.magnitude > 0 && isfinite(norm.magnitude) ? norm.total : 1;
}

/* Scaling */

void scale_run(Format format, void *out, const void *in, size_t n, double first, double second) {
    if (first == 0)
        memset(out, 0, n * format_size(format));
    else if (first != 1 || second != 1)
        kernels[format].scale(out, in, n, first, second);
    else if (out != in)
        memcpy(out, in, n * format_size(format));
}

/* Clamping */

int clamp_run(Format format, void *out, const void *in, size_t n, double low, double high) {
    /* Where much is out of bounds, the first few entries say so and save a pass. */
    size_t head = n < 256 ? n : 256;
    int found = kernels[format].exceeds(in, head, low, high) ||
                kernels[format].exceeds((const char *)in + head * format_size(format), n - head, low, high);
    if (found)
        kernels[format].clamp(out, in, n, low, high);
    else if (out != in)
        memcpy(out, in, n * format_size(format));
    return found;
}
