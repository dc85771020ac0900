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
    PyObject *tensor; /* borrowed */
    View kind;
    Value value;
} Scalar;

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
    const size_t bytes = old->kind.bits / 8u;
    if (!memcmp(&old->value, &value, bytes)) return Py_NewRef(old->tensor);
    void *data;
    PyObject *tensor = new_tensor(&old->kind, 1, &data);
    if (tensor) memcpy(data, &value, bytes);
    return tensor;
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
    int is_loaded = old && load(old, &before);
    if (!is_loaded || !(PyLong_Check(given) || (PyFloat_Check(given) && before.kind.code == DL_FLOAT)))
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
