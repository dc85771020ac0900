/* From Python's tensors to batches. */
#ifndef GRADRAIL_SCAN_H
#define GRADRAIL_SCAN_H

#include "torch.h"

#include "batch.h"

/* What a scan found. The values match those in ../__init__.py. */
enum { HAS_HISTORY = 1, UNWRITABLE = 2, SCATTERED_ROWS = 4, PERMUTED = 8 };

/* How much a scan asks of each tensor. */
typedef enum { TRUSTED, READING, WRITING } Purpose;

/* Describes a list of tensors. Returns NULL, with no exception unless memory ran out, if any is
 * not a plain, dense CPU tensor of a known format. The caller frees the batch. */
Batch *scan(PyObject *list, Purpose purpose, int *flags);

/* Which tensors are wanted, and which slice of each. */
typedef struct {
    int32_t device_type, device_id;
    int64_t task;
} Place;

#define ON_THE_CPU ((Place){DL_CPU, 0, NO_TASK})

/* Describes tensors whose entries pair up in memory, or gives 0. All but the first may be NULL,
 * which counts as empty, or hold bytes. */
int describe_alike(PyObject *const *tensors, Place place, Leaf *leaves, size_t count, int *flags);

/* Describes the scales for some entries, or gives 0. */
int describe_scales(PyObject *tensor, Place place, size_t entries, Leaf *leaf);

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
