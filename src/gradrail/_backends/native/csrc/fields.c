/* Between a state's 0-d tensors and Python numbers, several times faster than through torch. */
#include "fields.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "scan.h"

static int load(PyObject *tensor, Scalar *scalar) {
    PyObject *owner = NULL;
    View *kind = &scalar->kind;
    int ok = is_plain(tensor) && view_of(tensor, kind, &owner) && kind->dims == 0 &&
             kind->device_type == DL_CPU && kind->data &&
             (kind->code == DL_BOOL || (kind->code == DL_INT && kind->bits == 64) ||
              (kind->code == DL_FLOAT && kind->bits >= 32 && !requires_grad(tensor)));
    if (ok) memcpy(&scalar->value, (char *)kind->data + kind->byte_offset, kind->bits / 8u);
    scalar->tensor = tensor;
    Py_XDECREF(owner);
    return ok;
}

static PyObject *to_number(const View *kind, Value value) {
    if (kind->code == DL_BOOL) return PyBool_FromLong(value.flag);
    if (kind->code == DL_INT) return PyLong_FromLongLong(value.count);
    return PyFloat_FromDouble(kind->bits == 32 ? value.f32 : value.f64);
}

static Value of_real(const View *kind, double real) {
    if (kind->bits == 64) return (Value){.f64 = real};
    return (Value){.f32 = (float)(fabs(real) > FLT_MAX ? real * INFINITY : real)};
}

static Value of_number(const View *kind, PyObject *number) {
    if (kind->code == DL_BOOL) return (Value){.flag = PyObject_IsTrue(number) > 0};
    if (kind->code == DL_INT) return (Value){.count = PyLong_AsLongLong(number)};
    return of_real(kind, PyFloat_AsDouble(number));
}

/* Takes the reference to `item`, which is NULL after an error. */
static int put(PyObject *dict, PyObject *key, PyObject *item) {
    int status = item ? PyDict_SetItem(dict, key, item) : -1;
    Py_XDECREF(item);
    return status;
}

/* A field that holds `value`, which is the old one if that does. */
static PyObject *holding(const Scalar *old, Value value) {
    int same = !memcmp(&old->value, &value, old->kind.bits / 8u);
    return same ? Py_NewRef(old->tensor) : new_tensor(&old->kind, &value, 1, NULL);
}

DEFINE(read_fields) {
    PyObject *fields, *key, *field;
    if (!PyArg_ParseTuple(args, "O!", &PyDict_Type, &fields)) return NULL;
    PyObject *values = PyDict_Copy(fields);
    for (Py_ssize_t position = 0; values && PyDict_Next(fields, &position, &key, &field);) {
        Scalar scalar;
        if (load(field, &scalar) && put(values, key, to_number(&scalar.kind, scalar.value)) < 0)
            Py_CLEAR(values);
    }
    return values;
}

static PyObject *next_field(PyObject *key, PyObject *old, PyObject *given, PyObject *otherwise) {
    Scalar before;
    if (!(old && (PyFloat_Check(given) || PyLong_Check(given)) && load(old, &before)))
        return PyObject_CallFunctionObjArgs(otherwise, key, old ? old : Py_None, given, NULL);
    Value after = of_number(&before.kind, given);
    return PyErr_Occurred() ? NULL : holding(&before, after);
}

DEFINE(write_fields) {
    PyObject *fields, *values, *otherwise, *key, *given;
    if (!PyArg_ParseTuple(args, "O!O!O", &PyDict_Type, &fields, &PyDict_Type, &values, &otherwise))
        return NULL;
    PyObject *result = PyDict_Copy(fields);
    for (Py_ssize_t position = 0; result && PyDict_Next(values, &position, &key, &given);)
        if (put(result, key, next_field(key, PyDict_GetItem(fields, key), given, otherwise)) < 0)
            Py_CLEAR(result);
    return result;
}

/* The bytes of a CPU tensor of at most one dimension that needs no gradient, or NULL. */
static char *bytes_of(PyObject *tensor, View *kind, size_t *size) {
    PyObject *owner = NULL;
    int ok = is_plain(tensor) && view_of(tensor, kind, &owner) && kind->device_type == DL_CPU &&
             kind->data && !requires_grad(tensor) &&
             (kind->dims == 0 || (kind->dims == 1 && (!kind->strides || kind->strides[0] == 1)));
    if (ok) *size = (kind->dims ? (size_t)kind->shape[0] : 1) * kind->bits / 8u;
    Py_XDECREF(owner);
    return ok ? (char *)kind->data + kind->byte_offset : NULL;
}

static int overwrite(PyObject *old, PyObject *next, int depth) {
    PyObject *key, *item;
    if (!old || old == next) return old != NULL;
    if (depth && PyDict_CheckExact(old) && PyDict_CheckExact(next)) {
        for (Py_ssize_t position = 0; PyDict_Next(next, &position, &key, &item);)
            if (!overwrite(PyDict_GetItem(old, key), item, depth - 1)) return 0;
        return 1;
    }
    View kinds[2];
    size_t sizes[2];
    char *to = bytes_of(old, &kinds[0], &sizes[0]), *from = bytes_of(next, &kinds[1], &sizes[1]);
    if (!to || !from || sizes[0] != sizes[1] || kinds[0].code != kinds[1].code || is_inference(old))
        return 0;
    memmove(to, from, sizes[0]);
    return increment_version(old) == 0;
}

DEFINE(overwrite_fields) {
    PyObject *olds, *nexts;
    if (!PyArg_ParseTuple(args, "O!O!", &PyList_Type, &olds, &PyList_Type, &nexts)) return NULL;
    int ok = PyList_Size(olds) == PyList_Size(nexts);
    for (Py_ssize_t i = 0; ok && i < PyList_Size(olds); i++)
        ok = overwrite(PyList_GetItem(olds, i), PyList_GetItem(nexts, i), 2);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(ok);
}

/* Loads the fields of some names and kinds. `keys` keeps the names as Python's strings. */
static int load_each(PyObject *fields, int count, const char **names, const uint8_t *codes,
                     PyObject **keys, Scalar *found) {
    for (int i = 0; i < count; i++) {
        if (!keys[i] && !(keys[i] = PyUnicode_InternFromString(names[i]))) return 0;
        PyObject *field = PyDict_GetItem(fields, keys[i]);
        if (!field || !load(field, &found[i]) || found[i].kind.code != codes[i]) return 0;
        found[i].key = keys[i];
    }
    return 1;
}

DEFINE(below_the_peak) {
    enum { NORM, STEP, END, PEAK, COUNT };
    static const char *names[COUNT] = {"norm", "_step", "_block_end", "_block_peak"};
    static const uint8_t codes[COUNT] = {DL_FLOAT, DL_INT, DL_INT, DL_FLOAT};
    static PyObject *keys[COUNT];
    PyObject *fields;
    Scalar old[COUNT];
    double norm;
    if (!PyArg_ParseTuple(args, "O!d", &PyDict_Type, &fields, &norm)) return NULL;
    if (!load_each(fields, COUNT, names, codes, keys, old) || old[PEAK].kind.bits != 64 ||
        !(0 < norm && norm <= old[PEAK].value.f64 && old[STEP].value.count < old[END].value.count))
        return declined();
    PyObject *result = PyDict_Copy(fields);
    const Value step = {.count = old[STEP].value.count + 1};
    if (result && (put(result, keys[NORM], holding(&old[NORM], of_real(&old[NORM].kind, norm))) < 0 ||
                   put(result, keys[STEP], holding(&old[STEP], step)) < 0))
        Py_CLEAR(result);
    return result;
}

int load_metrics(PyObject *fields, Scalar metrics[METRICS]) {
    static const char *names[METRICS] = {"norm", "scale", "clipped", "clipped_steps", "_step"};
    static const uint8_t codes[METRICS] = {DL_FLOAT, DL_FLOAT, DL_BOOL, DL_INT, DL_INT};
    static PyObject *keys[METRICS];
    return load_each(fields, METRICS, names, codes, keys, metrics);
}

int put_metrics(PyObject *fields, const Scalar old[METRICS], double norm, double scale, int clipped) {
    const Value values[METRICS] = {of_real(&old[0].kind, norm),
                                   of_real(&old[1].kind, scale),
                                   {.flag = (uint8_t)clipped},
                                   {.count = old[3].value.count + clipped},
                                   {.count = old[4].value.count + 1}};
    for (int i = 0; i < METRICS; i++)
        if (put(fields, old[i].key, holding(&old[i], values[i])) < 0) return 0;
    return 1;
}

PyObject *after_a_step(PyObject *fields, int64_t **counts, size_t size) {
    static PyObject *step_key, *counts_key;
    if (!step_key && !(step_key = PyUnicode_InternFromString("_step"))) return NULL;
    if (!counts_key && !(counts_key = PyUnicode_InternFromString("_counts"))) return NULL;
    Scalar step;
    PyObject *old = PyDict_CheckExact(fields) ? PyDict_GetItem(fields, step_key) : NULL;
    if (!old || !load(old, &step) || step.kind.code != DL_INT) return NULL;
    PyObject *result = PyDict_Copy(fields);
    int ok = result && put(result, step_key, holding(&step, (Value){.count = step.value.count + 1})) == 0;
    if (ok && counts) {
        old = PyDict_GetItem(result, counts_key);
        const int64_t *entries = old ? integers_of(old, size) : NULL;
        View kind = {.code = DL_INT, .bits = 64, .dims = 1};
        ok = entries && put(result, counts_key, new_tensor(&kind, entries, size, (void **)counts)) == 0;
    }
    if (!ok) Py_CLEAR(result);
    return result;
}

PyObject *new_real(double real, int is_double) {
    View kind = {.code = DL_FLOAT, .bits = is_double ? 64 : 32};
    Value value = of_real(&kind, real);
    return new_tensor(&kind, &value, 1, NULL);
}
