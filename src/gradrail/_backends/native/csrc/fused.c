/* The clips of the fusion table: from a tree to its clipped entries in one call. On a small tree,
 * Python would be most of the time. Whatever is unusual gives None before anything is written. */
#include "fused.h"

#include <math.h>
#include <stdlib.h>

#define SMALLEST_WHOLE_FACTOR 0x1p-100

/* The batch of a tree that is safe to overwrite, and its tensors, which the caller releases. */
static Batch *writable(PyObject *tree, PyObject **tensors) {
    int flags = 0;
    if (!(*tensors = PyList_New(0))) return NULL;
    Batch *batch = flatten_trees(&tree, tensors, 1, 0) ? scan(*tensors, WRITING, &flags) : NULL;
    if (batch && batch->count && !(flags & (HAS_HISTORY | UNWRITABLE))) return batch;
    PyErr_Clear();
    Py_DECREF(*tensors);
    free(batch);
    return NULL;
}

/* The factor is worked out as in ../../norm.py. One that would have to be split is declined. */
static int find_factor(const Batch *batch, Clip *clip) {
    double p = clip->p, magnitude, total;
    int status;
    PyObject *leaves = NULL, *chosen = NULL;
    if (PyFloat_Check(clip->limit)) {
        RUN(status, batch, batch_norms(batch, PER_TREE, p, &magnitude, &total, threads));
    } else {
        leaves = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)(batch->count * sizeof(Norm)));
        if (!leaves) return 0;
        Norm *values = (Norm *)PyByteArray_AsString(leaves);
        RUN(status, batch, batch_norm_by_leaf(batch, p, &magnitude, &total, values, threads));
    }
    double multiple = 1;
    if (status == 0 && isfinite(magnitude)) {
        multiple = isinf(p) || total == 1 ? total : pow(total, 1 / p);
        clip->norm = magnitude * multiple;
        chosen = leaves ? PyObject_CallFunction(clip->limit, "dO", clip->norm, leaves) : Py_NewRef(clip->limit);
    }
    Py_XDECREF(leaves);
    if (!chosen) return 0;
    clip->skipped = chosen == Py_False;
    double limit = clip->skipped ? 0 : PyFloat_Check(chosen) ? PyFloat_AsDouble(chosen) : NAN;
    Py_DECREF(chosen);
    clip->clipped = clip->norm > limit;
    clip->factor = clip->clipped ? limit / multiple / magnitude : 1;
    return !isnan(limit) && (clip->factor >= SMALLEST_WHOLE_FACTOR || limit == 0);
}

PyObject *decide(const Batch *batch, Clip *clip) {
    if (clip->fields == Py_None) {
        int any_double = 0;
        for (size_t i = 0; i < batch->count; i++) any_double |= batch->leaves[i].format == F64;
        return find_factor(batch, clip) ? new_real(clip->norm, any_double) : declined();
    }
    Scalar metrics[METRICS];
    PyObject *fields = PyDict_CheckExact(clip->fields) ? PyDict_Copy(clip->fields) : NULL;
    int ok = fields && load_metrics(fields, metrics) && find_factor(batch, clip) &&
             put_metrics(fields, metrics, clip->norm, clip->factor, clip->clipped);
    if (!ok) Py_CLEAR(fields);
    return ok ? fields : declined();
}

DEFINE(clip_by_norm) {
    PyObject *tree, *tensors;
    Clip clip;
    const double one = 1;
    int status;
    if (!PyArg_ParseTuple(args, "OdOO", &tree, &clip.p, &clip.limit, &clip.fields)) return NULL;
    Batch *batch = writable(tree, &tensors);
    if (!batch) return declined();
    PyObject *result = decide(batch, &clip);
    if (result && result != Py_None && clip.clipped) {
        RUN(status, batch, batch_scale(batch, batch, PER_TREE, &clip.factor, &one, threads));
        if (status < 0 || increment_versions(tensors) < 0) Py_CLEAR(result);
    }
    Py_DECREF(tensors);
    free(batch);
    return result;
}

DEFINE(clip_by_value) {
    PyObject *tree, *tensors;
    double bounds[2 * FORMATS];
    int status;
    if (!PyArg_ParseTuple(args, "OO&", &tree, to_bounds, bounds)) return NULL;
    Batch *batch = writable(tree, &tensors);
    if (!batch) return declined();
    RUN(status, batch, batch_clamp(batch, batch, bounds, threads));
    if (status > 0 && increment_versions(tensors) < 0) status = -1;
    Py_DECREF(tensors);
    free(batch);
    return status < 0 ? NULL : PyBool_FromLong(status);
}
