/* From Python's tensors to batches. */
#ifndef GRADRAIL_SCAN_H
#define GRADRAIL_SCAN_H

#include "torch.h"

#include "batch.h"

/* How the entries of a dense tensor lie. */
enum { SCATTERED_ROWS = 1, PERMUTED = 2 };

/* Whether all of a list but its Nones are plain, dense CPU tensors that share no memory, and that
 * torch would write to. */
int are_writable(PyObject *list);

/* Which tensors are wanted, and which slice of each. */
typedef struct {
    int32_t device_type, device_id;
    int64_t task;
} Place;

#define ON_THE_CPU ((Place){DL_CPU, 0, NO_TASK})

/* Describes tensors whose entries pair up in memory, or gives 0. All but the first may be NULL,
 * which counts as empty, or hold bytes. */
int describe_alike(PyObject *const *tensors, Place place, Leaf *leaves, size_t count, int *flags);

/* Likewise on the CPU, where the first is a sparse gradient and the others are whole tables. The first
 * leaf describes the stored values, and gets a listing, which the caller must free. */
int describe_listed(PyObject *const *tensors, Leaf *leaves, size_t count);

/* Describes the scales for some entries, or gives 0. */
int describe_scales(PyObject *tensor, Place place, size_t entries, Leaf *leaf);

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
