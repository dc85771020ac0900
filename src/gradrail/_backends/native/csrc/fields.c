/* Between a state's 0-d tensors and Python numbers, several times faster than through torch. */
#include "functions.h"

#include <float.h>
#include <math.h>
#include <string.h>

typedef union {
    uint8_t flag;
    int64_t count;
    float f32;
    double f64;
} Value;

/* A plain 0-d CPU tensor of bool, int64, float32 or float64 that needs no gradient. */
typedef struct {
    PyObject *tensor; /* NULL for any other */
    View kind;
    Value value;
} Scalar;

/* How many fields are remembered between reading and writing. Further ones are loaded twice. */
#define REMEMBERED 12

static void load(PyObject *tensor, Scalar *scalar) {
    PyObject *owner = NULL;
    View *kind = &scalar->kind;
    int ok = is_plain(tensor) && view_of(tensor, kind, &owner) && kind->dims == 0 &&
             kind->device_type == DL_CPU && kind->data &&
             (kind->code == DL_BOOL || (kind->code == DL_INT && kind->bits == 64) ||
              (kind->code == DL_FLOAT && kind->bits >= 32 && !requires_grad(tensor)));
    if (ok) memcpy(&scalar->value, (char *)kind->data + kind->byte_offset, kind->bits / 8u);
    scalar->tensor = ok ? tensor : NULL;
    Py_XDECREF(owner);
}

static PyObject *to_number(const View *kind, Value value) {
    if (kind->code == DL_BOOL) return PyBool_FromLong(value.flag);
    if (kind->code == DL_INT) return PyLong_FromLongLong(value.count);
    return PyFloat_FromDouble(kind->bits == 32 ? value.f32 : value.f64);
}

static Value of_number(const View *kind, PyObject *number) {
    Value value = {.count = 0};
    if (kind->code == DL_BOOL) {
        value.flag = PyObject_IsTrue(number) > 0;
    } else if (kind->code == DL_INT) {
        value.count = PyLong_AsLongLong(number);
    } else {
        double real = PyFloat_AsDouble(number);
        if (kind->bits == 64)
            value.f64 = real;
        else
            value.f32 = (float)(fabs(real) > FLT_MAX ? real * INFINITY : real);
    }
    return value;
}

/* Takes the reference to `item`, which is NULL after an error. */
static int put(PyObject *dict, PyObject *key, PyObject *item) {
    int status = item ? PyDict_SetItem(dict, key, item) : -1;
    Py_XDECREF(item);
    return status;
}

/* The fields as numbers. The first `room` of them are also left in `loaded`. */
static PyObject *read_all(PyObject *fields, Scalar *loaded, size_t room) {
    PyObject *values = PyDict_Copy(fields), *key, *field;
    Py_ssize_t position = 0;
    for (size_t i = 0; values && PyDict_Next(fields, &position, &key, &field); i++) {
        Scalar spare, *scalar = i < room ? &loaded[i] : &spare;
        load(field, scalar);
        if (scalar->tensor && put(values, key, to_number(&scalar->kind, scalar->value)) < 0)
            Py_CLEAR(values);
    }
    return values;
}

static PyObject *next_field(PyObject *key, PyObject *old, PyObject *given, PyObject *otherwise,
                            const Scalar *loaded, size_t count) {
    Scalar before = {.tensor = NULL};
    if (old && (PyFloat_Check(given) || PyLong_Check(given))) {
        for (size_t i = 0; i < count && !before.tensor; i++)
            if (loaded[i].tensor == old) before = loaded[i];
        if (!before.tensor) load(old, &before);
    }
    if (!before.tensor)
        return PyObject_CallFunctionObjArgs(otherwise, key, old ? old : Py_None, given, NULL);
    Value after = of_number(&before.kind, given);
    if (PyErr_Occurred()) return NULL;
    int same = !memcmp(&before.value, &after, before.kind.bits / 8u);
    return same ? Py_NewRef(old) : new_scalar(&before.kind, &after);
}

static PyObject *write_all(PyObject *fields, PyObject *values, PyObject *otherwise,
                           const Scalar *loaded, size_t count) {
    PyObject *result = PyDict_Copy(fields), *key, *given;
    for (Py_ssize_t position = 0; result && PyDict_Next(values, &position, &key, &given);) {
        PyObject *old = PyDict_GetItem(fields, key);
        if (put(result, key, next_field(key, old, given, otherwise, loaded, count)) < 0)
            Py_CLEAR(result);
    }
    return result;
}

DEFINE(read_fields) {
    PyObject *fields;
    return PyArg_ParseTuple(args, "O!", &PyDict_Type, &fields) ? read_all(fields, NULL, 0) : NULL;
}

DEFINE(write_fields) {
    PyObject *fields, *values, *otherwise;
    if (!PyArg_ParseTuple(args, "O!O!O", &PyDict_Type, &fields, &PyDict_Type, &values, &otherwise))
        return NULL;
    return write_all(fields, values, otherwise, NULL, 0);
}

DEFINE(advance_fields) {
    PyObject *fields, *apply, *grads, *otherwise, *values, *changed, *result = NULL;
    Scalar loaded[REMEMBERED];
    if (!PyArg_UnpackTuple(args, "advance_fields", 4, 4, &fields, &apply, &grads, &otherwise))
        return NULL;
    size_t count = (size_t)PyDict_Size(fields);
    if (PyErr_Occurred() || !(values = read_all(fields, loaded, REMEMBERED))) return NULL;
    PyObject *returned = PyObject_CallFunctionObjArgs(apply, grads, values, NULL);
    if (returned && (changed = PyTuple_GetItem(returned, 1)))
        result = write_all(fields, changed, otherwise, loaded, count < REMEMBERED ? count : REMEMBERED);
    Py_XDECREF(returned);
    Py_DECREF(values);
    return result;
}

DEFINE(scalar) {
    PyObject *number;
    int is_double;
    if (!PyArg_ParseTuple(args, "O!p", &PyFloat_Type, &number, &is_double)) return NULL;
    View kind = {.code = DL_FLOAT, .bits = is_double ? 64 : 32};
    Value value = of_number(&kind, number);
    return new_scalar(&kind, &value);
}
