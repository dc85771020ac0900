/* The module's functions that are defined outside module.c. */
#ifndef GRADRAIL_FUNCTIONS_H
#define GRADRAIL_FUNCTIONS_H

#include "torch.h"

#define DEFINE(name) PyObject *py_##name(PyObject *Py_UNUSED(module), PyObject *args)

DEFINE(scalar);
DEFINE(operations);
DEFINE(run);
DEFINE(evaluate);
DEFINE(locate);

#endif
