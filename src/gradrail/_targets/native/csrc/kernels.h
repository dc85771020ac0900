/* Loops over one run of adjacent entries. `out` is either `in` itself or apart from it. */
#ifndef GRADRAIL_KERNELS_H
#define GRADRAIL_KERNELS_H

#include <stddef.h>

#include "program.h"

/* Where an instruction has come to among a leaf's values for its rows or columns, or among a piece's
 * terms for them. `length` and `inner` are the Span's. The entries lie in lines of `width`, of which
 * this is number `line` among those that share the `values`. */
typedef struct {
    double *values;
    size_t length, inner, width, line, column;
} Cursor;

static inline Cursor cursor_at(double *values, Span span, size_t entry) {
    const size_t length = (size_t)span.length, inner = (size_t)span.inner, width = inner == 1 ? length : inner;
    return (Cursor){values + entry / (length * inner) * inner, length, inner, width,
                    inner == 1 ? 0 : entry / inner % length, entry % width};
}

/* By no more entries than are left in its line. */
static inline void advance(Cursor *cursor, size_t entries) {
    if ((cursor->column += entries) < cursor->width) return;
    cursor->column = 0;
    if (cursor->inner > 1 && ++cursor->line < cursor->length) return;
    cursor->line = 0;
    cursor->values += cursor->inner;
}

/* What the interpreter needs for one piece of a leaf. `data` has where it starts in each slot. */
typedef struct {
    const Instruction *first, *end;
    char *const *data;
    const Word *formats;
    const double *singles;
    Cursor *cursors; /* for each single value that goes along an axis, which one instruction uses */
    Norm *accumulators;
    size_t slots, single_count, registers;
    const uint32_t *keys; /* for each single value that a dither reads, the leaf's own key */
    size_t start;         /* the index of the piece's first entry */
} Tiles;

typedef struct {
    double (*squares)(const void *in, size_t n);
    double (*absolutes)(const void *in, size_t n);
    double (*peak)(const void *in, size_t n);
    double (*powers)(const void *in, size_t n, double magnitude, double p);
    int (*exceeds)(const void *in, size_t n, double low, double high);
    void (*clamp)(void *out, const void *in, size_t n, double low, double high);
    void (*scale)(void *out, const void *in, size_t n, double first, double second);
    void (*tiles)(const Tiles *job, size_t size);
} Kernels;

#define AS_BORROWED(name, loop) BORROWED_##name,
typedef enum { BORROWED(AS_BORROWED) BORROWED_COUNT } Borrowed;
typedef void (*AnyFunction)(void);

/* For AVX2 and then AVX-512, for float and then double. Any may be NULL. */
extern AnyFunction borrowed_functions[2][2][BORROWED_COUNT];

/* The chosen instruction set's kernels, indexed by Format. */
extern const Kernels *kernels;

/* Chooses the widest instruction set that the CPU has, up to `widest` if given, and names it. */
const char *choose_kernels(const char *widest);

#endif
