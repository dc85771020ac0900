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

/* An optimizer's step, as `Formula` in ../../formula.py describes it. */
typedef enum { PLAIN = 0, TRACE = 1, RMS = 2, RMS_THEN_TRACE = 3, ADAM = 4, LION = 8 } Kind;

typedef struct {
    Kind kind;
    int apply, nesterov;
    double factor[2], b1, b2;
} Formula;

/* What goes with one gradient in that step. Adam's bias corrections are in the last three. */
typedef struct {
    char *param, *first, *second;
    double coupled, decoupled, rate, eps, eps_root, gain;
} Partners;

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

/* Those that return int give -1 when out of memory. `out` may be `in` itself. */
int batch_overlaps(const Batch *batch);
int batch_norms(const Batch *in, Per per, double p, double *magnitudes, double *totals, int threads);
/* The norm of the tree, as from `batch_norms`, and each leaf's from the same pass. */
int batch_norm_by_leaf(const Batch *in, double p, double *magnitude, double *total, Norm *leaves,
                       int threads);
/* A factor of 0 gives zeros even for NaN. */
int batch_scale(const Batch *out, const Batch *in, Per per, const double *first,
                const double *second, int threads);
/* Takes a (low, high) pair for each format, and returns whether any entry was outside it. */
int batch_clamp(const Batch *out, const Batch *in, const double *bounds, int threads);
/* With u = weight * in: along = u . other, and out = factor * (other - along * u). */
int batch_project(const Batch *out, const Batch *in, const Batch *other, double weight,
                  double factor, double *along, int threads);
/* Overwrites the moments, and the parameters or else the gradients. */
int batch_optimize(const Batch *grads, const Partners *partners, const Formula *formula, int threads);

#endif
