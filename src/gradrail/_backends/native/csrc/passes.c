/* The passes of batch.h: what to do with one piece, and how to join the pieces' results. */
#include <math.h>
#include <stdlib.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "kernels.h"
#include "sweep.h"

typedef struct {
    const Batch *out, *in;
    const double *first, *second; /* the pass's own numbers */
    void *results;                /* one for each piece */
} Job;

static char *data_of(const Batch *batch, const Piece *piece) {
    return batch->leaves[piece->leaf].data + piece->offset;
}

static Format format_of(const Job *job, const Piece *piece) {
    return job->in->leaves[piece->leaf].format;
}

void expect_writes(char *data, size_t bytes) {
#ifdef MADV_HUGEPAGE
    const uintptr_t huge = (uintptr_t)1 << 21;
    const uintptr_t begin = ((uintptr_t)data + huge - 1) & ~(huge - 1), end = ((uintptr_t)data + bytes) & ~(huge - 1);
    if (begin < end) madvise((void *)begin, end - begin, MADV_HUGEPAGE);
#endif
    (void)data, (void)bytes;
}

static void expect_outputs(const Batch *out) {
    for (const Leaf *leaf = out->leaves; leaf < out->leaves + out->count; leaf++)
        expect_writes(leaf->data, leaf->size * format_size(leaf->format));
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

static void measure_piece(void *data, const Piece *piece) {
    const Job *job = data;
    ((Norm *)job->results)[piece->slot] =
        norm_of_run(format_of(job, piece), data_of(job->in, piece), piece->size, *job->first);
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

/* The norm of each piece, which the caller frees. */
static Norm *measure(const Batch *in, Per per, double p, int threads) {
    Norm *pieces = malloc((count_pieces(in, per) + 1) * sizeof *pieces);
    if (pieces) sweep(in, per, measure_piece, &(Job){.in = in, .first = &p, .results = pieces}, threads);
    return pieces;
}

int batch_norms(const Batch *in, Per per, double p, double *magnitudes, double *totals, int threads) {
    const Norm zero = {0, 0};
    Norm *pieces = measure(in, per, p, threads), *next = pieces, norm = zero;
    if (!pieces) return -1;
    for (const Leaf *leaf = in->leaves; leaf < in->leaves + in->count; leaf++) {
        size_t count = pieces_per_row(in, leaf, per);
        for (size_t row = rows_of(leaf, per); row > 0; row--) {
            for (size_t k = 0; k < count; k++) norm = join_norms(norm, *next++, p);
            if (per == PER_TREE) continue;
            report_norm(norm, p, magnitudes++, totals++);
            norm = zero;
        }
    }
    if (per == PER_TREE) report_norm(norm, p, magnitudes, totals);
    free(pieces);
    return 0;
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

static void scale_piece(void *data, const Piece *piece) {
    const Job *job = data;
    scale_run(format_of(job, piece), data_of(job->out, piece), data_of(job->in, piece), piece->size,
              job->first[piece->row], job->second[piece->row]);
}

int batch_scale(const Batch *out, const Batch *in, Per per, const double *first,
                const double *second, int threads) {
    if (out != in) expect_outputs(out);
    sweep(in, per, scale_piece, &(Job){.out = out, .in = in, .first = first, .second = second},
          threads);
    return 0;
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

static void clamp_piece(void *data, const Piece *piece) {
    const Job *job = data;
    const Format format = format_of(job, piece);
    ((char *)job->results)[piece->slot] =
        (char)clamp_run(format, data_of(job->out, piece), data_of(job->in, piece), piece->size,
                        job->first[2 * format], job->first[2 * format + 1]);
}

int batch_clamp(const Batch *out, const Batch *in, const double *bounds, int threads) {
    size_t count = count_pieces(in, PER_TREE);
    char *found = malloc(count + 1);
    if (!found) return -1;
    if (out != in) expect_outputs(out);
    sweep(in, PER_TREE, clamp_piece, &(Job){.out = out, .in = in, .first = bounds, .results = found},
          threads);
    int any = memchr(found, 1, count) != NULL;
    free(found);
    return any;
}
