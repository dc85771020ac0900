#include "state.h"

#include <stdlib.h>

static const View KINDS[] = {[AS_FLOAT64] = {.code = DL_FLOAT, .bits = 64},
                             [AS_FLOAT32] = {.code = DL_FLOAT, .bits = 32},
                             [AS_INT64] = {.code = DL_INT, .bits = 64},
                             [AS_BOOL] = {.code = DL_BOOL, .bits = 8}};

static void decode(Type type, const char *from, double *to, Word n) {
    if (type == AS_FLOAT64 && n) memcpy(to, from, (size_t)n * sizeof *to);
    for (Word i = 0; type == AS_FLOAT32 && i < n; i++) to[i] = ((const float *)from)[i];
    for (Word i = 0; type == AS_INT64 && i < n; i++) to[i] = (double)((const int64_t *)from)[i];
    for (Word i = 0; type == AS_BOOL && i < n; i++) to[i] = from[i] != 0;
}

static int64_t integer_of(double real) { return real > -0x1p63 && real < 0x1p63 ? (int64_t)real : INT64_MIN; }

static void encode(Type type, const double *from, char *to, Word n) {
    if (type == AS_FLOAT64 && n) memcpy(to, from, (size_t)n * sizeof *from);
    for (Word i = 0; type == AS_FLOAT32 && i < n; i++) ((float *)to)[i] = (float)from[i];
    for (Word i = 0; type == AS_INT64 && i < n; i++) ((int64_t *)to)[i] = integer_of(from[i]);
    for (Word i = 0; type == AS_BOOL && i < n; i++) to[i] = from[i] != 0;
}

/* The number of entries if they are adjacent and in order, and otherwise -1. */
static Word contiguous_size(const View *view) {
    Word size = 1;
    for (int axis = view->dims - 1; axis >= 0; size *= view->shape[axis--])
        if (view->strides && view->shape[axis] > 1 && view->strides[axis] != size) return -1;
    return size;
}

Outcome read_tensor(PyObject *tensor, Word task, const Vector *vector, double *arena, char **data) {
    View view;
    PyObject *owner = NULL;
    Outcome outcome = DECLINED;
    if (is_plain(tensor) && view_of(tensor, &view, &owner) && view.device_type == DL_CPU &&
        select_task(&view, task) && !is_negative_view(tensor)) {
        const Word size = contiguous_size(&view);
        const int has_the_form = view.code == KINDS[vector->type].code && view.bits == KINDS[vector->type].bits &&
                                 view.dims == vector->dims && size == vector->length;
        if (size >= 0 && (view.data || !size)) outcome = has_the_form ? READY : STALE;
        *data = outcome == READY && size ? (char *)view.data + view.byte_offset : NULL;
    }
    if (outcome == READY) decode((Type)vector->type, *data, arena + vector->value, vector->length);
    Py_XDECREF(owner);
    return outcome == READY && !are_exact(vector->type, arena + vector->value, vector->length) ? DECLINED : outcome;
}

PyObject *new_vector(const Vector *vector, Word tasks, char **data) {
    View kind = KINDS[vector->type];
    kind.dims = vector->dims > 0 || tasks != NO_TASK;
    return new_tensor(&kind, (size_t)(vector->length * (tasks == NO_TASK ? 1 : tasks)), (void **)data);
}

void write_vector(const Vector *vector, const double *values, Word task, char *data) {
    const Word start = task == NO_TASK ? 0 : task * vector->length * (KINDS[vector->type].bits / 8);
    encode((Type)vector->type, values, data + start, vector->length);
}

static Py_ssize_t length_of(PyObject *node) {
    if (PyDict_CheckExact(node)) return PyDict_Size(node);
    return PyTuple_CheckExact(node) ? PyTuple_Size(node) : PyList_CheckExact(node) ? PyList_Size(node) : -1;
}

/* A borrowed reference, or NULL with no exception. */
static PyObject *child_of(PyObject *node, PyObject *key) {
    if (PyDict_CheckExact(node)) return PyDict_GetItem(node, key);
    Py_ssize_t index = PyLong_Check(key) ? PyLong_AsSsize_t(key) : -1;
    if (index < 0 || index >= length_of(node)) return NULL;
    return PyTuple_CheckExact(node) ? PyTuple_GetItem(node, index) : PyList_GetItem(node, index);
}

Outcome read_state(State *state, PyObject *root, double *arena, int overwrites) {
    const Program *program = state->program;
    const Container *containers = AT(program, Container, program->containers_at);
    const Field *fields = AT(program, Field, program->fields_at);
    state->containers = calloc(2 * (size_t)(program->containers + program->fields) + 1, sizeof(PyObject *));
    if (!state->containers) return PyErr_NoMemory(), FAILED;
    state->copies = state->containers + program->containers;
    state->fields = (Held *)(state->copies + program->containers);
    for (Word i = 0; i < program->containers; i++) {
        PyObject *node = i ? child_of(state->containers[containers[i].parent], PyTuple_GetItem(state->keys, i)) : root;
        if (!node || length_of(node) != containers[i].length) return STALE;
        state->containers[i] = Py_NewRef(node);
    }
    for (Word i = 0; i < program->fields; i++) {
        PyObject *key = PyTuple_GetItem(state->keys, program->containers + i);
        PyObject *tensor = child_of(state->containers[fields[i].container], key);
        if (!tensor) return STALE;
        state->fields[i].tensor = Py_NewRef(tensor);
        if (is_plain(tensor) && requires_grad(tensor)) return DECLINED;
        Outcome outcome = read_tensor(tensor, NO_TASK, &fields[i].old, arena, &state->fields[i].data);
        if (outcome != READY) return outcome;
        if (overwrites && is_inference(tensor)) return DECLINED;
    }
    return READY;
}

static PyObject *copy_of(PyObject *node) {
    if (PyDict_CheckExact(node)) return PyDict_Copy(node);
    if (PyList_CheckExact(node)) return PySequence_List(node);
    PyObject *copy = PyTuple_New(PyTuple_Size(node));
    for (Py_ssize_t i = 0; copy && i < PyTuple_Size(node); i++)
        PyTuple_SetItem(copy, i, Py_NewRef(PyTuple_GetItem(node, i)));
    return copy;
}

/* Puts a child, whose reference it takes, into the copy of a container. */
static int put_child(State *state, Word container, PyObject *key, PyObject *child) {
    const Program *program = state->program;
    PyObject *copy = state->copies[container];
    if (child && !copy && (copy = copy_of(state->containers[container]))) {
        const Word parent = AT(program, Container, program->containers_at)[container].parent;
        if (container && put_child(state, parent, PyTuple_GetItem(state->keys, container), copy) < 0) copy = NULL;
        state->copies[container] = copy;
    }
    if (child && copy && !PyDict_CheckExact(copy))
        return (PyTuple_CheckExact(copy) ? PyTuple_SetItem : PyList_SetItem)(copy, PyLong_AsSsize_t(key), child);
    int status = child && copy ? PyDict_SetItem(copy, key, child) : -1;
    Py_XDECREF(child);
    return status;
}

PyObject *tensor_of(const Vector *vector, const double *values) {
    char *data;
    PyObject *tensor = new_vector(vector, NO_TASK, &data);
    if (tensor) write_vector(vector, values, NO_TASK, data);
    return tensor;
}

DEFINE(scalar) {
    double value;
    int is_double;
    if (!PyArg_ParseTuple(args, "dp", &value, &is_double)) return NULL;
    return tensor_of(&(Vector){.length = 1, .type = is_double ? AS_FLOAT64 : AS_FLOAT32}, &value);
}

static PyObject *new_field(const Field *field, PyObject *old, const double *values) {
    PyObject *tensor = tensor_of(&field->old, values);
    if (!tensor || field->old.dims < 2) return tensor;
    PyObject *shaped = PyObject_CallMethod(tensor, "view_as", "(O)", old);
    Py_DECREF(tensor);
    return shaped;
}

PyObject *write_state(State *state, const double *arena, int overwrites) {
    const Program *program = state->program;
    for (Word i = 0; i < program->fields; i++) {
        const Field *field = AT(program, Field, program->fields_at) + i;
        const Held held = state->fields[i];
        if (field->next < 0 || !holds(arena, field->condition)) continue;
        const double *values = arena + field->next;
        if (!memcmp(values, arena + field->old.value, (size_t)field->old.length * sizeof *values)) continue;
        if (overwrites) write_vector(&field->old, values, NO_TASK, held.data);
        PyObject *key = PyTuple_GetItem(state->keys, program->containers + i);
        int status = overwrites ? increment_version(held.tensor)
                                : put_child(state, field->container, key, new_field(field, held.tensor, values));
        if (status < 0) return NULL;
    }
    return Py_NewRef(state->copies[0] ? state->copies[0] : state->containers[0]);
}

void release_state(State *state) {
    if (!state->containers) return;
    for (Word i = 0; i < state->program->fields; i++) Py_XDECREF(state->fields[i].tensor);
    for (Word i = 0; i < state->program->containers; i++) Py_XDECREF(state->containers[i]);
    Py_XDECREF(state->copies[0]);
    free(state->containers);
}
