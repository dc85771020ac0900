/* Flattens the usual kinds of tree, several times faster than through optree. */
#ifndef GRADRAIL_TREES_H
#define GRADRAIL_TREES_H

#include "torch.h"

#include "program.h"

/* Appends the leaves of some trees to a list each, in optree's order. Gives 0, with no exception,
 * unless the trees are alike and hold only lists, tuples, dicts, ordered dicts, plain tensors and
 * None. */
int flatten_trees(PyObject *const *trees, PyObject *const *lists, int count);

#endif
