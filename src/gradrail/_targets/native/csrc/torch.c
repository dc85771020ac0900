#include "torch.h"

#include <stdlib.h>
#include <string.h>

static const Exchange *exchange;
static PyObject *tensor_type, *parameter_type, *to_dlpack, *from_dlpack;
static PyObject *get_num_threads, *increment_all, *is_neg, *get_stored;

/* Tensor's getters, called directly: looking them up would cost as much as running them. */
static PyObject *requires_grad_getter, *version_getter, *is_leaf_getter, *is_sparse_getter;
static descrgetfunc call_getter;

static PyObject *attribute(PyObject *owner, const char *name) {
    return PyErr_Occurred() ? NULL : PyObject_GetAttrString(owner, name);
}

/* The `Layout` of ../headers.py. If `header` is 0, every question goes to torch. */
static struct {
    Py_ssize_t header, storage, autograd, version, keys;
    unsigned long long negative_keys;
} at;
static void (*bump_version)(const void *tensor); /* which throws unless there is a counter */

static const uintptr_t *header_of(PyObject *tensor) { return ((const uintptr_t **)tensor)[at.header]; }

int meet_torch(PyObject *hooks, PyObject *shortcuts) {
    PyObject *torch;
    unsigned long long bump;
    if (!PyArg_ParseTuple(hooks, "OOOOOOOOO", &torch, &increment_all, &get_stored, &from_dlpack,
                          &requires_grad_getter, &version_getter, &is_leaf_getter, &is_sparse_getter, &is_neg) ||
        !PyArg_ParseTuple(shortcuts, "nnnnnKK", &at.header, &at.storage, &at.autograd, &at.version,
                          &at.keys, &at.negative_keys, &bump))
        return -1;
    bump_version = at.header ? (void (*)(const void *))(uintptr_t)bump : NULL;
    Py_INCREF(hooks); /* which keeps its items alive */
    PyObject *nn = attribute(torch, "nn");
    parameter_type = attribute(nn, "Parameter");
    to_dlpack = attribute(torch, "to_dlpack");
    get_num_threads = attribute(torch, "get_num_threads");
    tensor_type = attribute(torch, "Tensor");
    Py_XDECREF(nn);
    if (PyErr_Occurred()) return -1;
    PyTypeObject *kind = &PyGetSetDescr_Type;
    if (Py_TYPE(requires_grad_getter) != kind || Py_TYPE(version_getter) != kind ||
        Py_TYPE(is_leaf_getter) != kind || Py_TYPE(is_sparse_getter) != kind) {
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

void fetch_tensors(PyObject *list, Py_ssize_t index) {
#ifdef __GNUC__
    if (!at.header || index + 12 >= PyList_Size(list)) return;
    PyObject *near = PyList_GetItem(list, index + 4), *far = PyList_GetItem(list, index + 8);
    __builtin_prefetch(PyList_GetItem(list, index + 12));
    for (int line = 0; is_plain(far) && line < 4; line++) __builtin_prefetch(header_of(far) + 8 * line);
    if (!is_plain(near)) return;
    __builtin_prefetch((const void *)header_of(near)[at.storage]);
    __builtin_prefetch((const void *)(header_of(near)[at.storage] + 64));
    __builtin_prefetch((const void *)header_of(near)[at.autograd]);
    __builtin_prefetch((const void *)header_of(near)[at.version]);
#endif
    (void)list, (void)index;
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

int select_task(View *view, int64_t task) {
    if (task == NO_TASK) return 1;
    if (view->dims < 1 || task >= view->shape[0]) return 0;
    int64_t stride = view->strides ? view->strides[0] : 1;
    for (int axis = 1; !view->strides && axis < view->dims; axis++) stride *= view->shape[axis];
    view->byte_offset += (uint64_t)(task * stride) * (view->bits / 8u);
    view->dims--;
    view->shape++;
    if (view->strides) view->strides++;
    return 1;
}

/* Whether an answer, which is released, is the given one. An error is no answer. */
static int is_answer(PyObject *answer, PyObject *expected) {
    if (!answer) PyErr_Clear();
    Py_XDECREF(answer);
    return answer == expected;
}

int requires_grad(PyObject *tensor) {
    if (at.header && !header_of(tensor)[at.autograd]) return 0;
    return !is_answer(call_getter(requires_grad_getter, tensor, NULL), Py_False);
}

int is_computed(PyObject *tensor) {
    return !is_answer(call_getter(is_leaf_getter, tensor, NULL), Py_True);
}

int is_sparse(PyObject *tensor) {
    if (at.header && header_of(tensor)[at.storage]) return 0;
    return !is_answer(call_getter(is_sparse_getter, tensor, NULL), Py_False);
}

PyObject *stored_in(PyObject *sparse) {
    PyObject *pair = PyObject_CallFunctionObjArgs(get_stored, sparse, NULL);
    if (!pair) PyErr_Clear();
    return pair;
}

int is_negative_view(PyObject *tensor) {
    if (at.header && !(header_of(tensor)[at.keys] & at.negative_keys)) return 0;
    return !is_answer(PyObject_CallFunctionObjArgs(is_neg, tensor, NULL), Py_False);
}

/* Only inference tensors lack a version, and asking for it is quicker than is_inference(). */
int is_inference(PyObject *tensor) {
    if (at.header) return !header_of(tensor)[at.version];
    PyObject *version = call_getter(version_getter, tensor, NULL);
    if (!version) PyErr_Clear();
    Py_XDECREF(version);
    return !version;
}

/* A small tensor's memory, behind the header of either version of DLPack. The tensor frees it. */
typedef struct {
    union {
        Managed versioned;
        struct {
            View view;
            void *context;
            void (*deleter)(void *self);
        } legacy;
    } header;
    int64_t size, stride, entries[];
} Memory;

static void free_memory(Managed *self) { free(self); }

PyObject *new_tensor(const View *kind, size_t size, void **data) {
    Memory *own = calloc(1, sizeof *own + size * sizeof(int64_t));
    if (!own) return PyErr_NoMemory();
    own->size = (int64_t)size;
    own->stride = 1;
    *data = own->entries;
    View view = {own->entries, DL_CPU, 0, kind->dims, kind->code, kind->bits, 1,
                 &own->size, &own->stride, 0};
    if (exchange) {
        void *tensor = NULL;
        own->header.versioned = (Managed){1, 0, NULL, free_memory, 0, view};
        return exchange->import_managed(&own->header.versioned, &tensor) == 0 ? tensor : NULL;
    }
    own->header.legacy.view = view;
    own->header.legacy.deleter = free;
    PyObject *capsule = PyCapsule_New(own, "dltensor", NULL);
    if (!capsule) free(own);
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

int increment_version(PyObject *tensor) {
    if (bump_version) {
        if (!is_inference(tensor)) bump_version((const uintptr_t *)tensor + at.header);
        return 0;
    }
    PyObject *result = PyObject_CallFunction(increment_all, "((O))", tensor);
    Py_XDECREF(result);
    return result ? 0 : -1;
}
