#include "sweep.h"

#ifdef _WIN32
#define pthread_atfork(before, in_parent, in_child) ((void)(in_child), 0) /* no fork there */
#else
#include <pthread.h>
#endif

static Pool pool;

/* A forked child has the pool's bookkeeping but not its threads, and would wait for ever. */
static void forget_pool(void) { pool.parallel = NULL; }

void borrow_pool(Pool borrowed) {
    pool = borrowed;
    if (pthread_atfork(NULL, NULL, forget_pool) != 0) forget_pool();
}

size_t count_pieces(const Batch *batch, Per per) {
    size_t pieces = 0;
    for (size_t i = 0; i < batch->count; i++)
        pieces += rows_of(&batch->leaves[i], per) * pieces_per_row(batch, &batch->leaves[i], per);
    return pieces;
}

typedef struct {
    const Batch *batch;
    Per per;
    Visit *visit;
    void *job;
} Sweep;

/* Visits the pieces that start in [begin, end), counting entries over the whole batch. */
static void visit_range(const Sweep *sweep, size_t begin, size_t end) {
    size_t entry = 0, first_row = 0, first_slot = 0;
    for (size_t index = 0; index < sweep->batch->count && entry < end; index++) {
        const Leaf *leaf = &sweep->batch->leaves[index];
        size_t rows = rows_of(leaf, sweep->per), width = width_of(leaf, rows);
        size_t pieces = pieces_per_row(sweep->batch, leaf, sweep->per);
        size_t most = piece_size(sweep->batch, leaf);
        for (size_t row = 0; entry + leaf->size > begin && row < rows; row++) {
            for (size_t k = 0; k < pieces; k++) {
                size_t start = row * width + k * most, left = width - k * most;
                if (entry + start < begin || entry + start >= end) continue;
                Piece piece = {index, sweep->per == PER_TREE ? 0 : first_row + row,
                               first_slot + row * pieces + k, start * format_size(leaf->format),
                               left < most ? left : most};
                sweep->visit(sweep->job, &piece);
            }
        }
        entry += leaf->size;
        first_row += rows;
        first_slot += rows * pieces;
    }
}

static void visit_share(void *data) {
    const Sweep *sweep = data;
    size_t team = (size_t)pool.team_size(), useful = sweep->batch->bytes / BYTES_PER_THREAD;
    size_t workers = team < useful ? team : useful, me = (size_t)pool.thread_number();
    size_t share = (sweep->batch->size + workers - 1) / workers;
    if (me < workers) visit_range(sweep, me * share, (me + 1) * share);
}

void sweep(const Batch *batch, Per per, Visit *visit, void *job, int threads) {
    Sweep plan = {batch, per, visit, job};
    int worthwhile = threads > 1 && batch->bytes >= 2 * BYTES_PER_THREAD;
    if (worthwhile && pool.parallel)
        /* Always the whole team: libgomp ends the threads that a smaller one leaves out. */
        pool.parallel(visit_share, &plan, (unsigned)threads, 0);
    else
        visit_range(&plan, 0, batch->size);
}
