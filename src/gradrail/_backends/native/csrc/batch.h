/* A batch: where each leaf's bytes lie, and the passes over them. Nothing here touches Python. */
#ifndef GRADRAIL_BATCH_H
#define GRADRAIL_BATCH_H

#include <stddef.h>

#include "formats.h"

/* What one norm or one factor covers. The values match `_PER` in ../__init__.py. */
typedef enum { PER_TREE, PER_LEAF, PER_UNIT, PER_EXAMPLE } Per;

typedef struct {
    char *data;
    size_t size; /* entries */
    size_t axis; /* length of axis 0 */
    int dims;
    Format format;
} Leaf;

typedef struct {
    size_t count, size, bytes;
    Leaf leaves[];
} Batch;

/* The norm is magnitude * total^(1/p). NaN or inf entries show in `magnitude`. */
typedef struct {
    double magnitude, total;
} Norm;

/* torch's own OpenMP runtime, so that no second pool competes with it for the cores. */
typedef struct {
    void (*parallel)(void (*work)(void *), void *data, unsigned threads, unsigned flags);
    int (*thread_number)(void);
    int (*team_size)(void);
} Pool;

/* Below this many bytes for each thread, waking it costs more than it saves. */
#define BYTES_PER_THREAD ((size_t)1 << 17)

void borrow_pool(Pool pool);
size_t count_rows(const Batch *batch, Per per);
/* Filling new memory is mostly page faults, so large outputs ask for huge pages, as NumPy's do. */
void expect_writes(char *data, size_t bytes);

/* The passes below, on one run of adjacent entries. `clamp_run` says whether any was outside. */
Norm norm_of_run(Format format, const void *in, size_t n, double p);
void scale_run(Format format, void *out, const void *in, size_t n, double first, double second);
int clamp_run(Format format, void *out, const void *in, size_t n, double low, double high);
Norm join_norms(Norm a, Norm b, double p);
/* A finished norm, in the form of ../../norm.py. */
void report_norm(Norm norm, double p, double *magnitude, double *total);

/* Those that return int give -1 when out of memory. `out` may be `in` itself. */
int batch_overlaps(const Batch *batch);
int batch_norms(const Batch *in, Per per, double p, double *magnitudes, double *totals, int threads);
/* A factor of 0 gives zeros even for NaN. */
int batch_scale(const Batch *out, const Batch *in, Per per, const double *first,
                const double *second, int threads);
/* Takes a (low, high) pair for each format, and returns whether any entry was outside it. */
int batch_clamp(const Batch *out, const Batch *in, const double *bounds, int threads);

#endif
