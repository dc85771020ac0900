#include "folds.h"

#include <math.h>
#include <stdlib.h>

#include "sweep.h"

/* A piece has a term for each column, so it takes this many rows to keep the terms few. It is a
 * multiple of the tile, as every piece must be. */
#define LEAST_ROWS 256

/* How a leaf takes part in a join, or NULL if that is along no axis or leaves the leaf out. */
static const Span *span_in(const Program *program, const Join *join, const Operands *operands, size_t leaf) {
    const Word index = operands->indices[leaf], class = AT(program, Word, program->class_at)[index];
    if (join->result.per != PER_AXES || AT(program, Word, join->accumulators_at)[class] < 0) return NULL;
    return AT(program, Span, join->result.first_at) + index;
}

int start_folds(Folds *folds, const Program *program, const Pass *pass, const Operands *operands) {
    Batch *batch = operands->batch;
    const Join *joins = AT(program, Join, pass->joins_at);
    const size_t count = (size_t)pass->joins;
    const Span *span;
    int is_needed = 0;
    *folds = (Folds){NULL, NULL};
    for (size_t leaf = 0; leaf < batch->count; leaf++) batch->leaves[leaf].least_piece = 0;
    for (size_t k = 0; k < count; k++) {
        for (size_t leaf = 0; joins[k].result.per == PER_AXES && leaf < batch->count; leaf++) {
            size_t *least = &batch->leaves[leaf].least_piece;
            span = span_in(program, &joins[k], operands, leaf);
            if (span && *least < LEAST_ROWS * (size_t)span->inner) *least = LEAST_ROWS * (size_t)span->inner;
            is_needed = 1;
        }
    }
    if (!is_needed) return 1;

    size_t *starts = folds->starts = calloc(count * batch->count + 1, sizeof *starts);
    if (!starts) return 0;
    for (size_t i = 0; i < count * batch->count; i++) {
        const Leaf *leaf = &batch->leaves[i % batch->count];
        starts[i + 1] = starts[i];
        if ((span = span_in(program, &joins[i / batch->count], operands, i % batch->count)))
            starts[i + 1] += leaf->size / (size_t)span->length +
                             pieces_per_row(batch, leaf, PER_TREE) * (size_t)span->inner;
    }
    if (!(folds->terms = malloc((starts[count * batch->count] + 1) * sizeof(double)))) return 0;
    for (size_t k = 0; k < count; k++) {
        const double neutral = joins[k].operation == TILE_sum ? 0 : -INFINITY;
        for (size_t i = starts[k * batch->count]; i < starts[(k + 1) * batch->count]; i++) folds->terms[i] = neutral;
    }
    return 1;
}

/* Two pieces in a row share at most `inner` results, so that much apart they share no term. */
double *terms_of(const Folds *folds, const Batch *batch, size_t join, size_t leaf, Span span, size_t entry) {
    const size_t piece = entry / piece_size(batch, &batch->leaves[leaf]);
    return folds->terms + folds->starts[join * batch->count + leaf] + piece * (size_t)span.inner;
}

static void join_leaf(const Folds *folds, const Batch *batch, size_t join, size_t leaf, Span span, int is_a_sum,
                      double *results) {
    const size_t size = batch->leaves[leaf].size, most = piece_size(batch, &batch->leaves[leaf]);
    const size_t inner = (size_t)span.inner, slab = (size_t)span.length * inner;
    for (size_t i = 0; !is_a_sum && i < size / (size_t)span.length; i++) results[i] = -INFINITY;
    for (size_t entry = 0; entry < size; entry += most) {
        const double *terms = terms_of(folds, batch, join, leaf, span, entry);
        const size_t last = (entry + most < size ? entry + most : size) - 1;
        for (size_t i = entry / slab * inner; i < (last / slab + 1) * inner; i++)
            results[i] = is_a_sum ? results[i] + terms[i] : LARGER(results[i], terms[i]);
    }
}

void join_folds(const Folds *folds, const Program *program, const Pass *pass, const Operands *operands,
                double *arena) {
    for (size_t k = 0; k < (size_t)pass->joins; k++) {
        const Join *join = AT(program, Join, pass->joins_at) + k;
        if (join->result.per != PER_AXES) continue;
        double *results = arena + join->result.value;
        for (Word i = 0; i < join->length; i++) results[i] = 0;
        for (size_t leaf = 0; leaf < operands->batch->count; leaf++) {
            const Span *span = span_in(program, join, operands, leaf);
            if (span) join_leaf(folds, operands->batch, k, leaf, *span, join->operation == TILE_sum, results + span->first);
        }
    }
}

void release_folds(Folds *folds) {
    free(folds->terms);
    free(folds->starts);
}
