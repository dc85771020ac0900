/* Reductions along an axis. Each piece of a leaf has terms of its own, which are joined in order
 * afterwards, so no result depends on the number of threads. */
#ifndef GRADRAIL_FOLDS_H
#define GRADRAIL_FOLDS_H

#include "program.h"

typedef struct {
    double *terms;
    size_t *starts; /* by join, then by leaf: where that leaf's terms are */
} Folds;

/* Sets each leaf's `least_piece` for a pass, and makes its terms. Gives 0 when out of memory. */
int start_folds(Folds *folds, const Program *program, const Pass *pass, const Operands *operands);
/* The terms of the piece that starts at an entry. They are indexed as its leaf's results are. */
double *terms_of(const Folds *folds, const Batch *batch, size_t join, size_t leaf, Span span, size_t entry);
void join_folds(const Folds *folds, const Program *program, const Pass *pass, const Operands *operands,
                double *arena);
void release_folds(Folds *folds);

#endif
