/* Reaches torch without linking to it: through DLPack and a few Python attributes. */
#ifndef GRADRAIL_TORCH_H
#define GRADRAIL_TORCH_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "dlpack_abi.h"

/* Takes the tuple of `extension_hooks` in ../../../_base/torch_internals.py. */
int meet_torch(PyObject *hooks);

/* Whether an object is a Tensor or a Parameter, and no subclass. The rest need that it is. */
int is_plain(PyObject *object);

/* Describes a tensor. The view is good until `*owner`, which may be NULL, is released. A tensor
 * that has no memory of its own gives 0. These three leave no exception set. */
int view_of(PyObject *tensor, View *view, PyObject **owner);
int requires_grad(PyObject *tensor);
int is_inference(PyObject *tensor);

/* A new 0-d CPU tensor with the dtype of `kind`, holding the bytes at `value`. */
PyObject *new_scalar(const View *kind, const void *value);

/* These give -1 with an exception. */
int torch_threads(void);
int increment_versions(PyObject *tensors);

#endif
