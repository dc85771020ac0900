/* The kernels of the fusion table: from a tree to its clipped entries in one call. On a small tree,
 * Python would be most of the time. Whatever is unusual gives None before anything is written. */
#include "fields.h"

#include <math.h>
#include <stdlib.h>

#include "scan.h"

/* Deeper trees, and those that contain themselves, are left to optree. */
#define DEEPEST 32
#define SMALLEST_WHOLE_FACTOR 0x1p-100

static PyObject *declined(void) { return PyErr_Occurred() ? NULL : Py_NewRef(Py_None); }

/* Appends the plain tensors in dicts, lists and tuples, in optree's order, so that sums round as
 * they do rule by rule. Gives 0 at anything else but None. */
static int gather(PyObject *node, PyObject *tensors, int depth) {
    if (!node || depth > DEEPEST) return 0;
    if (node == Py_None) return 1;
    if (is_plain(node)) return PyList_Append(tensors, node) == 0;
    int list = PyList_CheckExact(node), ok = list || PyTuple_CheckExact(node);
    Py_INCREF(node); /* comparing keys can run Python code that edits the tree */
    if (ok) {
        Py_ssize_t size = list ? PyList_Size(node) : PyTuple_Size(node);
        for (Py_ssize_t i = 0; ok && i < size; i++)
            ok = gather((list ? PyList_GetItem : PyTuple_GetItem)(node, i), tensors, depth + 1);
    } else if (PyDict_CheckExact(node)) {
        PyObject *keys = PyDict_Keys(node);
        ok = keys && PyList_Sort(keys) == 0;
        for (Py_ssize_t i = 0; ok && i < PyList_Size(keys); i++)
            ok = gather(PyDict_GetItem(node, PyList_GetItem(keys, i)), tensors, depth + 1);
        Py_XDECREF(keys);
    }
    Py_DECREF(node);
    return ok;
}

/* The batch of a tree that is safe to overwrite, and its tensors, which the caller releases. */
static Batch *writable(PyObject *tree, PyObject **tensors) {
    int flags = 0;
    if (!(*tensors = PyList_New(0))) return NULL;
    Batch *batch = gather(tree, *tensors, 0) ? scan(*tensors, WRITING, &flags) : NULL;
    if (batch && batch->count && !(flags & (HAS_HISTORY | UNWRITABLE))) return batch;
    PyErr_Clear();
    Py_DECREF(*tensors);
    free(batch);
    return NULL;
}

/* The factor is worked out as in ../../norm.py. One that would have to be split is declined. */
static PyObject *shrink(const Batch *batch, PyObject *tensors, double p, PyObject *given,
                        PyObject *fields) {
    Scalar metrics[METRICS];
    if (fields && !load_metrics(fields, metrics)) return declined();
    double magnitude, total, factor = 1, one = 1;
    int status, any_double = 0;
    RUN(status, batch, batch_norms(batch, PER_TREE, p, &magnitude, &total, threads));
    if (status < 0 || !isfinite(magnitude)) return declined();
    double multiple = isinf(p) || total == 1 ? total : pow(total, 1 / p), norm = magnitude * multiple;
    PyObject *chosen = PyFloat_Check(given) ? Py_NewRef(given) : PyObject_CallFunction(given, "d", norm);
    double limit = chosen && PyFloat_Check(chosen) ? PyFloat_AsDouble(chosen) : NAN;
    Py_XDECREF(chosen);
    if (isnan(limit)) return declined();
    if (norm > limit) {
        factor = limit / multiple / magnitude;
        if (factor < SMALLEST_WHOLE_FACTOR && limit != 0) return declined();
        RUN(status, batch, batch_scale(batch, batch, PER_TREE, &factor, &one, threads));
        if (status < 0 || increment_versions(tensors) < 0) return NULL;
    }
    if (fields) return put_metrics(fields, metrics, norm, factor, norm > limit);
    for (size_t i = 0; i < batch->count; i++) any_double |= batch->leaves[i].format == F64;
    return new_real(norm, any_double);
}

DEFINE(clip_by_norm) {
    PyObject *tree, *tensors, *limit, *fields;
    double p;
    if (!PyArg_ParseTuple(args, "OdOO", &tree, &p, &limit, &fields)) return NULL;
    if (fields != Py_None && !PyDict_CheckExact(fields)) return declined();
    Batch *batch = writable(tree, &tensors);
    if (!batch) return declined();
    /* A copy, so that no other thread can take the tensors away meanwhile. */
    PyObject *own = fields == Py_None ? NULL : PyDict_Copy(fields);
    PyObject *result = PyErr_Occurred() ? NULL : shrink(batch, tensors, p, limit, own);
    Py_XDECREF(own);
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
