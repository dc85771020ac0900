/* Loops over one run of adjacent entries. `out` is either `in` itself or apart from it. */
#ifndef GRADRAIL_KERNELS_H
#define GRADRAIL_KERNELS_H

#include <stddef.h>

#include "program.h"

/* A leaf's values for its rows or columns, or a piece's terms for them, with the rest of its Span. */
typedef struct {
    double *values;
    size_t length, inner;
} Along;

/* What the interpreter needs for one piece of a leaf. `data` has where it starts in each slot. */
typedef struct {
    const Instruction *first, *end;
    char *const *data;
    const Word *formats;
    const double *singles;
    const Along *alongs; /* for each single value that goes along an axis */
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

/* The chosen instruction set's kernels, indexed by Format. */
extern const Kernels *kernels;

/* Chooses the widest instruction set that the CPU has, up to `widest` if given, and names it. */
const char *choose_kernels(const char *widest);

#endif
