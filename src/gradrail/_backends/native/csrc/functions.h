/* The module's functions that are defined outside module.c. */
#ifndef GRADRAIL_FUNCTIONS_H
#define GRADRAIL_FUNCTIONS_H

#include "torch.h"

#define DEFINE(name) PyObject *py_##name(PyObject *Py_UNUSED(module), PyObject *args)

/* What a kernel returns in place of a result: None, or NULL after an error. */
static inline PyObject *declined(void) { return PyErr_Occurred() ? NULL : Py_NewRef(Py_None); }

DEFINE(scalar);
DEFINE(read_fields);
DEFINE(write_fields);
DEFINE(operations);
DEFINE(run);
DEFINE(functional_adam);

#endif
