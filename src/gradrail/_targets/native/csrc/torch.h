/* Reaches torch without linking to it: through DLPack and a few Python attributes. */
#ifndef GRADRAIL_TORCH_H
#define GRADRAIL_TORCH_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "dlpack_abi.h"

/* Takes `extension_hooks()` of ../../../_base/torch_internals.py, and `shortcuts()` of ../loader.py. */
int meet_torch(PyObject *hooks, PyObject *shortcuts);

/* Whether an object is a Tensor or a Parameter, and no subclass. The rest need that it is. */
int is_plain(PyObject *object);

/* Prefetches what describes the next few tensors of a list. With thousands of small leaves, waiting
 * for that would take longer than the arithmetic. */
void fetch_tensors(PyObject *list, Py_ssize_t index);

/* Describes a tensor. The view is good until `*owner`, which may be NULL, is released. A tensor
 * that has no memory of its own gives 0. These leave no exception set. */
int view_of(PyObject *tensor, View *view, PyObject **owner);
/* Narrows a view to one slice along axis 0, or gives 0 if it has no such slice. */
#define NO_TASK (-1)
int select_task(View *view, int64_t task);
int requires_grad(PyObject *tensor);
int is_computed(PyObject *tensor); /* whether autograd recorded how it was made */
/* Ask this before `view_of`, since torch takes a millisecond to refuse such a tensor there. */
int is_sparse(PyObject *tensor);
/* Its indices and values, as a new tuple, or NULL. */
PyObject *stored_in(PyObject *sparse);
int is_negative_view(PyObject *tensor);
int is_inference(PyObject *tensor);

/* A new CPU tensor of `size` zeros, which are at `*data`. It has the dtype of `kind`, and its 0 or
 * 1 dimensions. */
PyObject *new_tensor(const View *kind, size_t size, void **data);

/* These give -1 with an exception. */
int torch_threads(void);
int increment_version(PyObject *tensor);

#endif
