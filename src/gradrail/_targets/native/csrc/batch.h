/* A batch: where each leaf's bytes lie. Nothing here touches Python. */
#ifndef GRADRAIL_BATCH_H
#define GRADRAIL_BATCH_H

#include <stddef.h>

#include "formats.h"

/* What one norm or one factor covers. The values match `_PER` in ../assembler.py. */
typedef enum { PER_TREE, PER_LEAF, PER_UNIT, PER_AXES } Per;

typedef struct Listing Listing;

typedef struct {
    char *data;
    Listing *listing; /* for a sparse gradient, whose `size` is then that of its distinct rows */
    size_t size; /* entries */
    size_t axis; /* length of axis 0 */
    size_t least_piece; /* entries, in the pass that is running */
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
/* Filling new memory is mostly page faults, so large outputs ask for huge pages, as NumPy's do. */
void expect_writes(char *data, size_t bytes);

/* On one run of adjacent entries. A factor of 0 gives zeros even for NaN, and `clamp_run` says
 * whether any entry was outside. */
Norm norm_of_run(Format format, const void *in, size_t n, double p);
void scale_run(Format format, void *out, const void *in, size_t n, double first, double second);
int clamp_run(Format format, void *out, const void *in, size_t n, double low, double high);
Norm join_norms(Norm a, Norm b, double p);
/* A finished norm, in the form of ../../norm.py. */
void report_norm(Norm norm, double p, double *magnitude, double *total);

/* Gives -1 when out of memory. */
int batch_overlaps(const Batch *batch);

#endif
