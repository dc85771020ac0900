/* The two commonest jobs in one call each, for trees so small that Python would be most of the time.
 * Whatever is unusual gives None before anything is written, and takes the general path. */
#include "functions.h"

#include <math.h>
#include <stdlib.h>

#include "scan.h"

/* As in ../../interface.py. */
#define SMALLEST_WHOLE_FACTOR 0x1p-100

static PyObject *declined(void) { return PyErr_Occurred() ? NULL : Py_NewRef(Py_None); }

/* The batch of a tree that is safe to overwrite, and its tensors, which the caller releases. */
static Batch *writable(PyObject *tree, PyObject **tensors) {
    int flags = 0;
    PyObject *leaves = flatten(tree, NULL); /* the order only decides how a sum is rounded */
    Batch *batch = leaves && leaves != Py_None ? scan(leaves, WRITING, &flags) : NULL;
    int usual = batch && batch->count && !(flags & (HAS_HISTORY | UNWRITABLE));
    if (usual && flags & HAS_NONE) {
        PyObject *present = PyList_New(0);
        for (Py_ssize_t i = 0; present && usual && i < PyList_Size(leaves); i++)
            usual = PyList_GetItem(leaves, i) == Py_None || !PyList_Append(present, PyList_GetItem(leaves, i));
        Py_DECREF(leaves);
        leaves = present;
    }
    if (usual && leaves) {
        *tensors = leaves;
        return batch;
    }
    Py_XDECREF(leaves);
    free(batch);
    return NULL;
}

static PyObject *shrink(const Batch *batch, PyObject *tensors, double p, PyObject *given) {
    double magnitude, total, factor = 1, one = 1;
    int status, any_double = 0;
    RUN(status, batch, batch_norms(batch, PER_TREE, p, &magnitude, &total, threads));
    if (status < 0 || !isfinite(magnitude)) return declined();
    double size = isinf(p) || total == 1 ? total : pow(total, 1 / p), norm = magnitude * size;
    PyObject *bound = PyFloat_Check(given) ? Py_NewRef(given) : PyObject_CallFunction(given, "d", norm);
    double limit = bound && PyFloat_Check(bound) ? PyFloat_AsDouble(bound) : NAN;
    Py_XDECREF(bound);
    if (isnan(limit)) return declined();
    if (norm > limit) {
        factor = limit / size / magnitude;
        if (factor < SMALLEST_WHOLE_FACTOR) return declined();
        RUN(status, batch, batch_scale(batch, batch, PER_TREE, &factor, &one, threads));
        if (status < 0 || increment_versions(tensors) < 0) return NULL;
    }
    for (size_t i = 0; i < batch->count; i++) any_double |= batch->leaves[i].format == F64;
    return Py_BuildValue("ddOO", norm, factor, norm > limit ? Py_True : Py_False,
                         any_double ? Py_True : Py_False);
}

DEFINE(express_shrink) {
    PyObject *tree, *tensors, *limit;
    double p;
    if (!PyArg_ParseTuple(args, "OdO", &tree, &p, &limit)) return NULL;
    Batch *batch = writable(tree, &tensors);
    if (!batch) return declined();
    PyObject *result = shrink(batch, tensors, p, limit);
    Py_DECREF(tensors);
    free(batch);
    return result;
}

DEFINE(express_clamp) {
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

DEFINE(gradients) {
    PyObject *params, *grads;
    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &params) || !(grads = PyList_New(0))) return NULL;
    for (Py_ssize_t i = 0; i < PyList_Size(params); i++) {
        PyObject *param = PyList_GetItem(params, i), *grad = is_plain(param) ? grad_of(param) : NULL;
        int ok = grad && (grad == Py_None || PyList_Append(grads, grad) == 0);
        Py_XDECREF(grad);
        if (!ok) {
            Py_DECREF(grads);
            return declined();
        }
    }
    return grads;
}
