/* From Python's trees and tensors to batches. */
#ifndef GRADRAIL_SCAN_H
#define GRADRAIL_SCAN_H

#include "torch.h"

#include "batch.h"

/* What a scan found. The values match those in ../__init__.py. */
enum { HAS_NONE = 1, HAS_HISTORY = 2, UNWRITABLE = 4, SCATTERED_ROWS = 8 };

/* How much a scan asks of each tensor. */
typedef enum { TRUSTED, READING, WRITING } Purpose;

/* The leaves of dicts, lists and tuples of plain tensors and None, in optree's order. For any
 * other tree it returns None. So it does at a dict if `sorts_dicts` is given and returns False. */
PyObject *flatten(PyObject *tree, PyObject *sorts_dicts);

/* Describes a list of tensors and Nones. Returns NULL, with no exception unless memory ran out, if
 * any is not a plain, dense CPU tensor of a known format. The caller frees the batch. */
Batch *scan(PyObject *list, Purpose purpose, int *flags);

/* The entries of a dense float64 CPU tensor of the given size, or NULL with an exception. */
double *doubles_of(PyObject *tensor, size_t size);

/* Runs a pass, which may use `threads`. Other Python threads go on meanwhile, unless it is over too
 * soon to matter. `status` is negative if there is an exception. */
#define RUN(status, batch, pass)                               \
    do {                                                       \
        int threads = 1;                                       \
        if ((batch)->bytes < BYTES_PER_THREAD) {               \
            status = pass;                                     \
        } else if ((status = threads = torch_threads()) > 0) { \
            PyThreadState *saved = PyEval_SaveThread();        \
            status = pass;                                     \
            PyEval_RestoreThread(saved);                       \
        }                                                      \
        if (status < 0 && !PyErr_Occurred()) PyErr_NoMemory(); \
    } while (0)

#endif
