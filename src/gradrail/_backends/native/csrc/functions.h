/* The module's functions that are defined outside module.c. */
#ifndef GRADRAIL_FUNCTIONS_H
#define GRADRAIL_FUNCTIONS_H

#include "torch.h"

#define DEFINE(name) PyObject *py_##name(PyObject *Py_UNUSED(module), PyObject *args)

/* A PyArg_ParseTuple converter from a tuple to a (low, high) pair of doubles for each format. */
int to_bounds(PyObject *tuple, void *bounds);

/* What a kernel returns in place of a result: None, or NULL after an error. */
static inline PyObject *declined(void) { return PyErr_Occurred() ? NULL : Py_NewRef(Py_None); }

DEFINE(read_fields);
DEFINE(write_fields);
DEFINE(overwrite_fields);
DEFINE(below_the_peak);
DEFINE(clip_by_norm);
DEFINE(clip_by_value);
DEFINE(optimize);
DEFINE(functional_adam);
DEFINE(ring_set);
DEFINE(ring_quantile);
DEFINE(ring_moments);

#endif
