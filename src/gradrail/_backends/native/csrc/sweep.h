/* Cuts a batch into pieces and visits them on torch's threads.
 *
 * The cuts depend on the shapes alone, and each piece has a slot of its own for its result, so no
 * result depends on the number of threads. */
#ifndef GRADRAIL_SWEEP_H
#define GRADRAIL_SWEEP_H

#include "batch.h"

typedef struct {
    size_t leaf, row, slot; /* indices within the whole batch */
    size_t offset;          /* bytes into the leaf */
    size_t size;            /* entries */
} Piece;

typedef void Visit(void *job, const Piece *piece);

size_t rows_of(const Leaf *leaf, Per per);
size_t pieces_per_row(const Batch *batch, const Leaf *leaf, Per per);
size_t count_pieces(const Batch *batch, Per per);

void sweep(const Batch *batch, Per per, Visit *visit, void *job, int threads);

#endif
