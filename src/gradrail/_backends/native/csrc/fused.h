/* What the kernels of the fusion table share. */
#ifndef GRADRAIL_FUSED_H
#define GRADRAIL_FUSED_H

#include "fields.h"
#include "scan.h"

#define MOST_TREES 4

/* Appends the leaves of some trees to a list each, in optree's order, so that sums round as they do
 * rule by rule. Gives 0, with no exception, unless the trees are alike and hold only lists, tuples,
 * dicts, ordered dicts, plain tensors and None. */
int flatten_trees(PyObject *const *trees, PyObject *const *lists, int count, int keep_none);

/* A global clip. `limit` is a `Limit` of ../../per_leaf.py. */
typedef struct {
    double p;
    PyObject *limit, *fields; /* the latter are the clipper's, or None */
    double norm, factor;
    int clipped, skipped;
} Clip;

/* Measures a batch and finds the factor. Returns the clipper's next fields if it was given them,
 * and otherwise the norm as a tensor. None declines. */
PyObject *decide(const Batch *batch, Clip *clip);

#endif
