/* One pass of a program: each piece goes through its class's code, and the results are joined. */
#include <math.h>
#include <stdlib.h>

#include "folds.h"
#include "kernels.h"
#include "narrowing.h"
#include "sweep.h"

/* The instructions of a Code whose sinks are active. Those on tiles are from `first` to `end`. */
typedef struct {
    const Code *code;
    const Instruction *start, *first, *end, *stop;
    size_t registers;
    uint64_t touched; /* a bit for each register that they may use, so that no other is prefetched */
    uint32_t written; /* and for each slot that they write */
} Active;

typedef struct {
    const Program *program;
    const Pass *pass;
    const Operands *operands;
    double *arena;
    Folds folds;
    const Active *active;     /* for each class */
    const size_t *first_rows; /* for each leaf, where pieces go by unit */
    Norm *accumulators;       /* by piece, then by accumulator */
    char *wrote;              /* for each piece, whether a `piece_hold` did */
} Job;

static const Code *code_for(const Program *program, const Pass *pass, Word class) {
    return AT(program, Code, AT(program, Word, pass->codes_at)[class]);
}

static Word class_of(const Program *program, const Operands *operands, size_t leaf) {
    return AT(program, Word, program->class_at)[operands->indices[leaf]];
}

uint32_t written_by(const Program *program, const Pass *pass, Word class, const double *arena) {
    const Code *code = code_for(program, pass, class);
    const Sink *sinks = AT(program, Sink, code->sinks_at);
    uint32_t slots = 0;
    for (Word k = 0; k < code->sinks; k++)
        if (sinks[k].slot >= 0 && holds(arena, sinks[k].condition)) slots |= 1u << sinks[k].slot;
    return slots;
}

/* Copies the active instructions to `free`. */
static Active activate(const Program *program, const Code *code, const double *arena, Instruction *free) {
    const Instruction *all = AT(program, Instruction, code->instructions_at);
    Active active = {code, free, free, free, free, 0, 0, 0};
    Word sinks = 0;
    for (Word k = 0; k < code->sinks; k++)
        sinks |= (Word)holds(arena, AT(program, Sink, code->sinks_at)[k].condition) << k;
    for (const Instruction *op = all; op < all + code->instructions; op++) {
        if (!(op->sinks & sinks)) continue;
        *free++ = *op;
        active.stop = free;
        active.touched |= 1ull << op->a | 1ull << op->b | 1ull << op->c | 1ull << op->d;
        if (op->operation < TILE_norm) active.touched |= 1ull << op->result;
        if (op->operation <= TILE_piece_norm) active.end = free;
        if (op->operation == TILE_piece_norm) active.first = free;
        if (op->operation < TILE_norm && op->result >= MOST_SLOTS + (Word)active.registers)
            active.registers = (size_t)op->result - MOST_SLOTS + 1;
    }
    return active;
}

static Word position_of(const Program *program, const Single *single, Word index, size_t row) {
    if (single->per == PER_TREE) return single->value;
    if (single->per == PER_LEAF) return single->value + index;
    return single->value + AT(program, Word, single->first_at)[index] + (Word)row;
}

/* The values that a piece reads for a single that goes along an axis, or else the terms it adds to. */
static Cursor cursor_for(const Job *job, const Single *single, size_t leaf, size_t entry) {
    const Span span = AT(job->program, Span, single->first_at)[job->operands->indices[leaf]];
    double *values = job->arena + single->value + span.first;
    for (size_t k = 0; k < (size_t)job->pass->joins; k++)
        if (AT(job->program, Join, job->pass->joins_at)[k].result.value == single->value)
            values = terms_of(&job->folds, job->operands->batch, k, leaf, span, entry);
    return cursor_at(values, span, entry);
}

static void run_on_piece(const Job *job, const Tiles *tiles, const Instruction *op, const Piece *piece) {
    const Format format = (Format)tiles->formats[op->a];
    const double s = tiles->singles[op->s], t = tiles->singles[op->t];
    char *data = tiles->data[op->a];
    if (op->operation == TILE_piece_norm) {
        tiles->accumulators[op->result] = norm_of_run(format, data, piece->size, s);
    } else if (op->operation == TILE_piece_hold) {
        job->wrote[piece->slot] = (char)clamp_run(format, data, data, piece->size, s, t);
        if (op->result >= 0) tiles->accumulators[op->result].total = job->wrote[piece->slot];
    } else {
        scale_run(format, data, tiles->data[op->b], piece->size, op->operation == TILE_piece_zero ? 0 : s, t);
    }
}

/* Runs a class's code on a piece, whose entries in each slot are at `pointers`. */
static void run_code(const Job *job, const Active *active, const Piece *piece, size_t start, const Word *formats,
                     char **pointers) {
    const Program *program = job->program;
    const size_t slots = (size_t)program->slots;
    Norm *accumulators = job->accumulators + piece->slot * (size_t)job->pass->accumulators;
    const Single *places = AT(program, Single, active->code->singles_at);
    const size_t row = job->first_rows ? piece->row - job->first_rows[piece->leaf] : 0;
    double singles[MOST_SINGLES];
    Cursor cursors[MOST_SINGLES];
    for (Word k = 0; k < active->code->singles; k++) {
        const Word index = job->operands->indices[piece->leaf];
        singles[k] = places[k].per == PER_AXES ? 0 : job->arena[position_of(program, &places[k], index, row)];
        if (places[k].per == PER_AXES) cursors[k] = cursor_for(job, &places[k], piece->leaf, start);
    }

    uint32_t keys[MOST_SINGLES];
    const Tiles tiles = {active->first, active->end, pointers, formats, singles, cursors, accumulators,
                         slots, (size_t)active->code->singles, active->registers, keys, start};
    for (const Instruction *op = active->start; op < active->first; op++) run_on_piece(job, &tiles, op, piece);
    for (const Instruction *op = active->first; op < active->end; op++) {
        if (op->operation == TILE_max) accumulators[op->result].total = -INFINITY;
        if (op->operation == TILE_dither) keys[op->s] = key_for(singles[op->s], job->operands->indices[piece->leaf]);
    }
    if (active->first < active->end) kernels[active->code->is_double ? F64 : F32].tiles(&tiles, piece->size);
    for (const Instruction *op = active->end; op < active->stop; op++) run_on_piece(job, &tiles, op, piece);
}

/* Likewise on a copy of some listed rows, which stays in the cache until it is written back. */
static void run_on_rows(const Job *job, const Active *active, const Piece *piece, size_t start, const Word *formats) {
    const Listing *listing = job->operands->batch->leaves[piece->leaf].listing;
    const size_t slots = (size_t)job->program->slots;
    char *const *tables = job->operands->data + piece->leaf * slots;
    _Alignas(64) char copies[LISTED_BYTES];
    char *pointers[MOST_SLOTS];
    for (size_t k = 0; k < slots; k++) {
        pointers[k] = formats[k] >= 0 && active->touched >> k & 1 ? copies + k * listing->piece * sizeof(double) : NULL;
        if (pointers[k])
            gather_rows(listing, (Format)formats[k], k ? tables[k] : NULL, start, piece->size, pointers[k]);
    }
    run_code(job, active, piece, start, formats, pointers);
    for (size_t k = 1; k < slots; k++)
        if (active->written >> k & 1)
            scatter_rows(listing, (Format)formats[k], tables[k], start, piece->size, pointers[k]);
}

static void visit(void *data, const Piece *piece) {
    const Job *job = data;
    const Program *program = job->program;
    const Word class = class_of(program, job->operands, piece->leaf);
    const Active *active = &job->active[class];
    if (active->start == active->stop) return;

    const Leaf *leaf = &job->operands->batch->leaves[piece->leaf];
    const size_t slots = (size_t)program->slots, start = piece->offset / format_size(leaf->format);
    const Word *formats = AT(program, Word, program->formats_at) + (size_t)class * slots;
    if (leaf->listing) {
        run_on_rows(job, active, piece, start, formats);
        return;
    }
    char *pointers[MOST_SLOTS];
    for (size_t k = 0; k < slots; k++) {
        char *whole = formats[k] >= 0 && active->touched >> k & 1 ? job->operands->data[piece->leaf * slots + k] : NULL;
        pointers[k] = whole ? whole + bytes_of((Format)formats[k], start) : NULL;
    }
    run_code(job, active, piece, start, formats, pointers);
}

/* Until a maximum is finished, its `second` says whether it has met an entry. */
static void join_piece(const Join *join, Norm piece, double p, double *first, double *second) {
    if (join->operation == TILE_norm) {
        Norm both = *first == 0 ? piece : join_norms((Norm){*first, *second}, piece, p);
        *first = both.magnitude;
        *second = both.total;
    } else if (join->operation == TILE_sum) {
        *first += piece.total;
    } else {
        *first = *second != 0 && (isnan(*first) || *first > piece.total) ? *first : piece.total;
        *second = 1;
    }
}

static void join_pieces(const Job *job, const Join *join, Per per, double *arena) {
    const Program *program = job->program;
    const Batch *batch = job->operands->batch;
    const size_t width = (size_t)job->pass->accumulators;
    const double p = arena[join->p];
    double *firsts = arena + join->result.value, *seconds = arena + join->second;
    for (Word i = 0; i < join->length; i++) firsts[i] = seconds[i] = 0;
    const Norm *next = job->accumulators;
    for (size_t leaf = 0; leaf < batch->count; leaf++) {
        const Word own = AT(program, Word, join->accumulators_at)[class_of(program, job->operands, leaf)];
        const size_t rows = rows_of(&batch->leaves[leaf], per);
        const size_t pieces = pieces_per_row(batch, &batch->leaves[leaf], per);
        for (size_t row = 0; own >= 0 && row < rows; row++) {
            Word i = position_of(program, &join->result, job->operands->indices[leaf], row) - join->result.value;
            for (size_t k = 0; k < pieces; k++)
                join_piece(join, next[(row * pieces + k) * width + (size_t)own], p, &firsts[i], &seconds[i]);
        }
        next += rows * pieces * width;
    }
    for (Word i = 0; join->operation == TILE_norm && i < join->length; i++)
        report_norm((Norm){firsts[i], seconds[i]}, p, &firsts[i], &seconds[i]);
}

int run_pass(const Program *program, const Pass *pass, const Operands *operands, double *arena, int threads) {
    const Batch *batch = operands->batch;
    const Per per = pass->by_unit ? PER_UNIT : PER_TREE;
    Folds folds;
    if (!start_folds(&folds, program, pass, operands)) return release_folds(&folds), -1;
    const size_t pieces = count_pieces(batch, per), classes = (size_t)program->classes;
    size_t instructions = 0;
    for (Word class = 0; class < program->classes; class++)
        instructions += (size_t)code_for(program, pass, class)->instructions;
    const size_t accumulators = pieces * (size_t)pass->accumulators, rows = pass->by_unit ? batch->count : 0;
    Norm *memory = calloc(1, accumulators * sizeof(Norm) + instructions * sizeof(Instruction) +
                                 classes * sizeof(Active) + rows * sizeof(size_t) + pieces + 1);
    if (!memory) return release_folds(&folds), -1;
    Instruction *spare = (Instruction *)(memory + accumulators);
    Active *active = (Active *)(spare + instructions);
    size_t *first_rows = (size_t *)(active + classes);
    const Job job = {program, pass, operands, arena, folds, active, rows ? first_rows : NULL, memory,
                     (char *)(first_rows + rows)};

    int has_work = 0;
    for (Word class = 0; class < program->classes; class++) {
        active[class] = activate(program, code_for(program, pass, class), arena, spare);
        active[class].written = written_by(program, pass, class, arena);
        has_work |= active[class].stop != spare;
        spare += active[class].stop - spare;
    }
    for (size_t leaf = 1; leaf < rows; leaf++)
        first_rows[leaf] = first_rows[leaf - 1] + rows_of(&batch->leaves[leaf - 1], per);
    if (has_work) sweep(batch, per, visit, (void *)&job, threads);
    const Join *joins = AT(program, Join, pass->joins_at);
    for (Word k = 0; k < pass->joins; k++)
        if (joins[k].result.per != PER_AXES) join_pieces(&job, &joins[k], per, arena);
    join_folds(&folds, program, pass, operands, arena);
    release_folds(&folds);
    int wrote = memchr(job.wrote, 1, pieces) != NULL;
    free(memory);
    return wrote;
}
