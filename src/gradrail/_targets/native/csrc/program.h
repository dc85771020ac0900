/* A compiled program, as ../assembler.py lays it out: one array of 64-bit words.
 *
 * A name that ends in `_at` is a position in that array. A `value` or a `condition` is a position in
 * the arena, the float64 array that holds every single value during a step. -1 stands for none. */
#ifndef GRADRAIL_PROGRAM_H
#define GRADRAIL_PROGRAM_H

#include "batch.h"
#include "elementwise.h"

typedef int64_t Word;

/* For one class of leaves. A program may have any number of trees, of which each class uses some. */
#define MOST_SLOTS 32
#define MOST_REGISTERS 64
#define MOST_SINGLES 128

typedef struct {
    Word count, trees, slots, classes, arena, present, sizes;
    Word class_at;   /* each leaf's class, or -1 for one that the program leaves out */
    Word formats_at; /* for each class, the format of each slot, or -1 where it has no use for it */
    Word sources_at; /* for each class, the tree that each slot comes from */
    Word roles_at;   /* each tree's Role */
    Word rows_at;    /* each leaf's units, or -1 if those are unknown; -1 if none matter */
    Word containers, containers_at, fields, fields_at, inputs, inputs_at, exports, exports_at;
    Word steps, steps_at;
} Program;

#define AT(program, Type, position) ((const Type *)((const Word *)(program) + (position)))

typedef enum { IS_WRITTEN = 1, MAY_REQUIRE_GRAD = 2, MUST_BE_IN_ORDER = 4 } Role;

/* The state. The keys are in a tuple beside the words: the containers', and then the fields'. */

typedef struct {
    Word parent, length;
} Container;

typedef enum { AS_FLOAT64, AS_FLOAT32, AS_INT64, AS_BOOL } Type;

/* A small tensor in the arena: an input, an export or a field. */
typedef struct {
    Word value, length, type, dims;
} Vector;

typedef struct {
    Word container;
    Vector old;
    Word next, condition;
} Field;

/* The arena holds an integer below this exactly, and after any few additions. A step that reads a
 * larger one, or makes one by a product, is declined. */
#define LARGEST_INTEGER 0x1p48

static inline int are_exact(Word type, const double *values, Word n) {
    for (Word i = 0; type == AS_INT64 && i < n; i++)
        if (values[i] >= LARGEST_INTEGER || values[i] <= -LARGEST_INTEGER) return 0;
    return 1;
}

/* Steps on single values. An operand's stride is 0 where one value stands for a whole vector. */

#define VALUE_OPERATIONS(X) \
    ELEMENTWISE(X) X(sum, ) X(amax, ) X(amin, ) X(any, ) X(all, ) X(gather, ) X(require, ) X(call, ) X(pass, )

#define AS_VALUE_OPERATION(name, loop) VALUE_##name,
typedef enum { VALUE_OPERATIONS(AS_VALUE_OPERATION) } ValueOperation;

typedef struct {
    Word operation, type, length, result;
    struct {
        Word value, stride;
    } operands[3];
} Step;

/* Passes over the entries. */

typedef struct {
    Word by_unit, accumulators;
    Word codes_at; /* where each class's Code is */
    Word joins, joins_at;
} Pass;

/* `s` to `v` below are single values, and `a` to `d` are registers: first the slots' own
 * memory, and then scratch. The last few operations take a whole piece of a slot at once. */
#define TILE_OPERATIONS(X)                                                                           \
    ELEMENTWISE(X) X(load, ) X(store, ) X(fill, ) X(narrow, ) X(hold, ) X(scale, ) X(a_times_s, )    \
    X(a_plus_s, ) X(a_over_s, ) X(as_plus_bt, ) X(as_plus_btc, ) X(a_over_root, ) X(a_if_s, )        \
    X(a_over_root_plus_c, ) X(a_at_least_s, ) X(a_at_most_s, ) X(split_bf16, )                       \
    X(dither, ) X(rounded_bf16, ) X(rounded_f16, ) X(nearest_bf16, ) X(nearest_f16, ) X(high_bf16, ) \
    X(high_f16, ) X(low_bf16, ) X(low_f16, ) X(extended_bf16, ) X(extended_f16, )                    \
    X(rounded_bf16_stored, ) X(nearest_bf16_stored, ) X(change, ) X(rounded_f16_stored, )            \
    X(block_scale, ) X(encoded, ) X(decoded, ) X(spread, ) X(norm, ) X(sum, ) X(dot, ) X(max, )      \
    X(outside, ) X(sum_along, ) X(dot_along, ) X(max_along, )                                         \
    X(piece_norm, ) X(piece_scale, ) X(piece_hold, ) X(piece_zero, )

#define AS_TILE_OPERATION(name, loop) TILE_##name,
typedef enum { TILE_OPERATIONS(AS_TILE_OPERATION) } TileOperation;

/* `result` is a register, or else an accumulator. It runs only if one of its `sinks` is active. */
typedef struct {
    Word operation, result, a, b, c, d, s, t, u, v, sinks;
} Instruction;

/* A single value. `first_at` has where each leaf's units start in it, or else each leaf's Span. */
typedef struct {
    Word value, per, first_at;
} Single;

/* As in _program/axes.py. */
typedef struct {
    Word first, length, inner;
} Span;

/* The larger of two, or NaN if either is. */
#define LARGER(x, y) ((x) != (x) || (x) > (y) ? (x) : (y))

/* A store into a slot, or a reduction. */
typedef struct {
    Word condition, slot;
} Sink;

/* What a pass does to one class of leaves. The instructions on tiles come between those on pieces. */
typedef struct {
    Word is_double, instructions, instructions_at, singles, singles_at, sinks, sinks_at;
} Code;

/* Joins the accumulators of the pieces into the results of a reduction. */
typedef struct {
    Word operation, p, second; /* `second` is the total of a norm */
    Single result;
    Word length;
    Word accumulators_at; /* for each class, or -1 for one that takes no part */
} Join;

static inline int holds(const double *arena, Word condition) {
    return condition < 0 || arena[condition] != 0;
}

/* Gives 0 if a requirement or an index fails, or an integer grows too large. */
int run_step(const Step *step, double *arena);

/* The leaves that have a gradient, with their tensors in every slot. */
typedef struct {
    Batch *batch;     /* the first slot's */
    Word *indices;    /* each one's index in the tree */
    char **data;      /* by leaf, then by slot */
    size_t all_bytes; /* in all the slots */
} Operands;

/* The slots that a pass is about to write, for a class. */
uint32_t written_by(const Program *program, const Pass *pass, Word class, const double *arena);
/* Returns -1 when out of memory, and otherwise whether a `piece_hold` wrote anything. */
int run_pass(const Program *program, const Pass *pass, const Operands *operands, double *arena,
             int threads);

#endif
