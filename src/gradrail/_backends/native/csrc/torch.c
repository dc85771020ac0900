#include "torch.h"

#include <stdlib.h>
#include <string.h>

static const Exchange *exchange;
static PyObject *tensor_type, *parameter_type, *to_dlpack, *from_dlpack;
static PyObject *get_num_threads, *increment_version;

/* Tensor's getters, called directly: looking them up would cost as much as running them. */
static PyObject *requires_grad_getter, *version_getter;
static descrgetfunc call_getter;

static PyObject *attribute(PyObject *owner, const char *name) {
    return PyErr_Occurred() ? NULL : PyObject_GetAttrString(owner, name);
}

int meet_torch(PyObject *hooks) {
    PyObject *torch;
    if (!PyArg_ParseTuple(hooks, "OOOOO", &torch, &increment_version, &from_dlpack,
                          &requires_grad_getter, &version_getter))
        return -1;
    Py_INCREF(hooks); /* which keeps its items alive */
    PyObject *nn = attribute(torch, "nn");
    parameter_type = attribute(nn, "Parameter");
    to_dlpack = attribute(torch, "to_dlpack");
    get_num_threads = attribute(torch, "get_num_threads");
    tensor_type = attribute(torch, "Tensor");
    Py_XDECREF(nn);
    if (PyErr_Occurred()) return -1;
    PyTypeObject *kind = &PyGetSetDescr_Type;
    if (Py_TYPE(requires_grad_getter) != kind || Py_TYPE(version_getter) != kind) {
        PyErr_SetString(PyExc_TypeError, "torch.Tensor's attributes are not the expected getters");
        return -1;
    }
    call_getter = (descrgetfunc)PyType_GetSlot(kind, Py_tp_descr_get);

    /* Recent versions of torch exchange tensors without making a capsule for each. */
    PyObject *capsule = attribute(tensor_type, "__dlpack_c_exchange_api__");
    const Exchange *offered = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    exchange = offered && offered->major == 1 && offered->view ? offered : NULL;
    Py_XDECREF(capsule);
    PyErr_Clear();
    return 0;
}

int is_plain(PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    return type == tensor_type || type == parameter_type;
}

int view_of(PyObject *tensor, View *view, PyObject **owner) {
    *owner = NULL;
    if (exchange) {
        if (exchange->view(tensor, view) == 0) return 1;
    } else if ((*owner = PyObject_CallFunctionObjArgs(to_dlpack, tensor, NULL))) {
        const View *held = PyCapsule_GetPointer(*owner, "dltensor");
        if (held) {
            *view = *held;
            return 1;
        }
    }
    PyErr_Clear();
    return 0;
}

int requires_grad(PyObject *tensor) {
    PyObject *answer = call_getter(requires_grad_getter, tensor, NULL);
    if (!answer) PyErr_Clear();
    Py_XDECREF(answer);
    return answer != Py_False;
}

/* Only inference tensors lack a version, and asking for it is quicker than is_inference(). */
int is_inference(PyObject *tensor) {
    PyObject *version = call_getter(version_getter, tensor, NULL);
    if (!version) PyErr_Clear();
    Py_XDECREF(version);
    return !version;
}

/* A scalar's memory, behind the header of either version of DLPack. The tensor frees it. */
typedef struct Scalar {
    union {
        Managed versioned;
        struct {
            View view;
            void *context;
            void (*deleter)(void *self);
        } legacy;
    } header;
    int64_t value;
} Scalar;

static void free_scalar(Managed *self) { free(self); }

PyObject *new_scalar(const View *kind, const void *value) {
    static int64_t no_axes[1];
    Scalar *scalar = calloc(1, sizeof *scalar);
    if (!scalar) return PyErr_NoMemory();
    memcpy(&scalar->value, value, kind->bits / 8u);
    View view = {&scalar->value, DL_CPU, 0, 0, kind->code, kind->bits, 1, no_axes, no_axes, 0};
    if (exchange) {
        void *tensor = NULL;
        scalar->header.versioned = (Managed){1, 0, NULL, free_scalar, 0, view};
        return exchange->import_managed(&scalar->header.versioned, &tensor) == 0 ? tensor : NULL;
    }
    scalar->header.legacy.view = view;
    scalar->header.legacy.deleter = free;
    PyObject *capsule = PyCapsule_New(scalar, "dltensor", NULL);
    if (!capsule) free(scalar);
    PyObject *tensor = capsule ? PyObject_CallFunctionObjArgs(from_dlpack, capsule, NULL) : NULL;
    Py_XDECREF(capsule);
    return tensor;
}

int torch_threads(void) {
    PyObject *count = PyObject_CallNoArgs(get_num_threads);
    int threads = count ? (int)PyLong_AsLong(count) : -1;
    Py_XDECREF(count);
    return threads;
}

int increment_versions(PyObject *tensors) {
    PyObject *result = PyObject_CallFunctionObjArgs(increment_version, tensors, NULL);
    Py_XDECREF(result);
    return result ? 0 : -1;
}
