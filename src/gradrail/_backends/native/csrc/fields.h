/* A state's 0-d tensors. */
#ifndef GRADRAIL_FIELDS_H
#define GRADRAIL_FIELDS_H

#include "functions.h"

typedef union {
    uint8_t flag;
    int64_t count;
    float f32;
    double f64;
} Value;

/* A plain 0-d CPU tensor of bool, int64, float32 or float64 that needs no gradient. */
typedef struct {
    PyObject *key, *tensor; /* borrowed */
    View kind;
    Value value;
} Scalar;

/* A clipper's metrics, as `report` in _transforms/clip_metrics.py makes them for a finite step.
 * Loading gives 0 unless all are there as scalars. */
#define METRICS 5
int load_metrics(PyObject *fields, Scalar metrics[METRICS]);
int put_metrics(PyObject *fields, const Scalar old[METRICS], double norm, double scale, int clipped);

/* A copy of the fields in which `_step` is one more, or NULL. If `counts` is given, `_counts` is a
 * copy too, of `size` entries, which the caller advances. */
PyObject *after_a_step(PyObject *fields, int64_t **counts, size_t size);

/* A new 0-d float32 or float64 tensor. */
PyObject *new_real(double real, int is_double);

#endif
