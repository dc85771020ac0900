/* The Python face of the extension. ../_kernels.pyi documents each function. */
#include "functions.h"

#include "kernels.h"
#include "scan.h"

#define CAPSULE "gradrail.batch"

static int to_batch(PyObject *capsule, void *batch) {
    return (*(Batch **)batch = PyCapsule_GetPointer(capsule, CAPSULE)) != NULL;
}

/* From a tuple to a (low, high) pair of doubles for each format. */
static int to_bounds(PyObject *tuple, void *bounds) {
    for (int i = 0; i < 2 * FORMATS; i++) {
        PyObject *item = PyTuple_GetItem(tuple, i);
        if (!item) return 0;
        ((double *)bounds)[i] = PyFloat_AsDouble(item);
    }
    return !PyErr_Occurred();
}

static void free_batch(PyObject *capsule) { free(PyCapsule_GetPointer(capsule, CAPSULE)); }

/* The batch of a list of tensors shaped like `in`, or `in` itself for None. */
static Batch *twin_of(Batch *in, PyObject *list) {
    if (list == Py_None) return in;
    int flags = 0;
    Batch *twin = scan(list, TRUSTED, &flags);
    int alike = twin && twin->count == in->count;
    for (size_t i = 0; alike && i < in->count; i++)
        alike = twin->leaves[i].size == in->leaves[i].size &&
                twin->leaves[i].format == in->leaves[i].format;
    if (alike) return twin;
    free(twin);
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "the tensors do not match the batch");
    return NULL;
}

static void free_twin(Batch *twin, const Batch *in) {
    if (twin != in) free(twin);
}

static DEFINE(setup) {
    PyObject *hooks, *shortcuts;
    unsigned long long parallel, thread_number, team_size;
    if (!PyArg_ParseTuple(args, "OO(KKK)", &hooks, &shortcuts, &parallel, &thread_number, &team_size))
        return NULL;
    if (meet_torch(hooks, shortcuts) < 0) return NULL;
    borrow_pool((Pool){(void (*)(void (*)(void *), void *, unsigned, unsigned))(uintptr_t)parallel,
                       (int (*)(void))(uintptr_t)thread_number, (int (*)(void))(uintptr_t)team_size});
    Py_RETURN_NONE;
}

static DEFINE(choose_simd) {
    const char *widest = NULL;
    if (!PyArg_ParseTuple(args, "|z", &widest)) return NULL;
    return PyUnicode_FromString(choose_kernels(widest));
}

static DEFINE(scan) {
    PyObject *list;
    int writing, flags = 0;
    if (!PyArg_ParseTuple(args, "Op", &list, &writing)) return NULL;
    Batch *batch = scan(list, writing ? WRITING : READING, &flags);
    if (!batch) return PyErr_Occurred() ? NULL : Py_BuildValue("Oi", Py_None, 0);
    PyObject *capsule = PyCapsule_New(batch, CAPSULE, free_batch);
    if (!capsule) free(batch);
    return Py_BuildValue("Ni", capsule, flags);
}

static DEFINE(count_rows) {
    Batch *in;
    int per;
    if (!PyArg_ParseTuple(args, "O&i", to_batch, &in, &per)) return NULL;
    return PyLong_FromSize_t(count_rows(in, (Per)per));
}

static DEFINE(norm) {
    Batch *in;
    double p, magnitude, total;
    int status;
    if (!PyArg_ParseTuple(args, "O&d", to_batch, &in, &p)) return NULL;
    RUN(status, in, batch_norms(in, PER_TREE, p, &magnitude, &total, threads));
    return status < 0 ? NULL : Py_BuildValue("dd", magnitude, total);
}

static DEFINE(norms) {
    Batch *in;
    PyObject *magnitude_tensor, *total_tensor;
    double p, *magnitudes, *totals;
    int per, status;
    if (!PyArg_ParseTuple(args, "O&diOO", to_batch, &in, &p, &per, &magnitude_tensor, &total_tensor))
        return NULL;
    size_t rows = count_rows(in, (Per)per);
    if (!(magnitudes = doubles_of(magnitude_tensor, rows)) ||
        !(totals = doubles_of(total_tensor, rows)))
        return NULL;
    RUN(status, in, batch_norms(in, (Per)per, p, magnitudes, totals, threads));
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

/* A float's value, kept in `slot`, or a tensor's entries. */
static const double *factors_of(PyObject *given, size_t rows, double *slot) {
    if (rows != 1 || !PyFloat_Check(given)) return doubles_of(given, rows);
    *slot = PyFloat_AsDouble(given);
    return slot;
}

static DEFINE(scale) {
    Batch *in, *out;
    PyObject *outputs, *given[2];
    double slots[2];
    const double *first, *second;
    int per, status;
    if (!PyArg_ParseTuple(args, "O&OiOO", to_batch, &in, &outputs, &per, &given[0], &given[1]))
        return NULL;
    size_t rows = per == PER_TREE ? 1 : count_rows(in, (Per)per);
    if (!(first = factors_of(given[0], rows, &slots[0])) ||
        !(second = factors_of(given[1], rows, &slots[1])) || !(out = twin_of(in, outputs)))
        return NULL;
    RUN(status, in, batch_scale(out, in, (Per)per, first, second, threads));
    free_twin(out, in);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static DEFINE(clamp) {
    Batch *in, *out;
    PyObject *outputs;
    double bounds[2 * FORMATS];
    int status;
    if (!PyArg_ParseTuple(args, "O&OO&", to_batch, &in, &outputs, to_bounds, bounds) ||
        !(out = twin_of(in, outputs)))
        return NULL;
    RUN(status, in, batch_clamp(out, in, bounds, threads));
    free_twin(out, in);
    return status < 0 ? NULL : PyBool_FromLong(status);
}

#define FUNCTION(name) {#name, py_##name, METH_VARARGS, NULL}

static PyMethodDef functions[] = {
    FUNCTION(setup),
    FUNCTION(choose_simd),
    FUNCTION(scan),
    FUNCTION(count_rows),
    FUNCTION(norm),
    FUNCTION(norms),
    FUNCTION(scale),
    FUNCTION(clamp),
    FUNCTION(scalar),
    FUNCTION(read_fields),
    FUNCTION(write_fields),
    FUNCTION(operations),
    FUNCTION(run),
    FUNCTION(evaluate),
    FUNCTION(locate),
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModule_Create(&definition); }
