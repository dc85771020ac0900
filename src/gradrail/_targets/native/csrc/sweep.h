/* Cuts a batch into pieces and visits them on torch's threads.
 *
 * The cuts depend on the shapes alone, and each piece has a slot of its own for its result, so no
 * result depends on the number of threads. */
#ifndef GRADRAIL_SWEEP_H
#define GRADRAIL_SWEEP_H

#include "listing.h"

typedef struct {
    size_t leaf, row, slot; /* indices within the whole batch */
    size_t offset;          /* bytes into the leaf */
    size_t size;            /* entries */
} Piece;

typedef void Visit(void *job, const Piece *piece);

/* Entries in a piece. A large batch has room for four long streams in each, within the L2 cache. A
 * small one has short pieces, which the threads can share evenly. */
static inline size_t piece_size(const Batch *batch, const Leaf *leaf) {
    if (leaf->listing) return leaf->listing->piece;
    const size_t usual = batch->size < (size_t)1 << 22 ? 8192 : ((size_t)1 << 18) / format_size(leaf->format);
    return usual > leaf->least_piece ? usual : leaf->least_piece;
}

static inline size_t rows_of(const Leaf *leaf, Per per) {
    return per == PER_UNIT && leaf->dims > 1 ? leaf->axis : 1;
}

static inline size_t width_of(const Leaf *leaf, size_t rows) {
    return rows > 1 ? leaf->size / rows : leaf->size;
}

static inline size_t pieces_per_row(const Batch *batch, const Leaf *leaf, Per per) {
    size_t width = width_of(leaf, rows_of(leaf, per)), most = piece_size(batch, leaf);
    return width <= most ? width > 0 : (width + most - 1) / most;
}

size_t count_pieces(const Batch *batch, Per per);

void sweep(const Batch *batch, Per per, Visit *visit, void *job, int threads);

#endif
