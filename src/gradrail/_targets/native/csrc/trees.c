#include "trees.h"

/* Deeper trees, and those that contain themselves, are left to optree. */
#define DEEPEST 32

typedef struct {
    PyObject *const *lists;
    int count;
} Walk;

static int is_ordered_dict(PyObject *node) {
    static PyObject *type;
    if (!type) {
        PyObject *module = PyImport_ImportModule("collections");
        type = module ? PyObject_GetAttrString(module, "OrderedDict") : NULL;
        Py_XDECREF(module);
    }
    return (PyObject *)Py_TYPE(node) == type;
}

/* A new reference to a list or tuple of a node's children. All the nodes must have the first one's `keys`. */
static PyObject *children_of(PyObject *node, PyObject **keys, int is_first) {
    if (PyList_CheckExact(node) || PyTuple_CheckExact(node)) return *keys ? NULL : Py_NewRef(node);
    int is_sorted = PyDict_CheckExact(node);
    if (!(is_sorted || is_ordered_dict(node)) || !(is_first || *keys)) return NULL;
    PyObject *own = PyMapping_Keys(node), *children = NULL;
    int ok = own && (!is_sorted || PyList_Sort(own) == 0) &&
             (is_first || PyObject_RichCompareBool(own, *keys, Py_EQ) == 1);
    if (ok) children = PyTuple_New(PyList_Size(own));
    for (Py_ssize_t i = 0; children && i < PyList_Size(own); i++) {
        PyObject *child = PyDict_GetItem(node, PyList_GetItem(own, i));
        if (!child || PyTuple_SetItem(children, i, Py_NewRef(child)) < 0) Py_CLEAR(children);
    }
    if (is_first)
        *keys = own;
    else
        Py_XDECREF(own);
    return children;
}

static int is_leaf(PyObject *node) { return node == Py_None || is_plain(node); }

/* Whether the nodes are lists of leaves, of one length. Most trees are, and a copy flattens each. */
static int are_flat(PyObject *const *nodes, int count) {
    for (int k = 0; k < count; k++) {
        if (!PyList_CheckExact(nodes[k]) || PyList_Size(nodes[k]) != PyList_Size(nodes[0])) return 0;
        for (Py_ssize_t i = 0, size = PyList_Size(nodes[k]); i < size; i++)
            if (!is_leaf(PyList_GetItem(nodes[k], i))) return 0;
    }
    return 1;
}

static int walk(const Walk *job, PyObject *const *nodes, int depth) {
    int ok = depth <= DEEPEST;
    if (is_leaf(nodes[0])) {
        for (int k = 0; ok && k < job->count; k++)
            ok = is_leaf(nodes[k]) && PyList_Append(job->lists[k], nodes[k]) == 0;
        return ok;
    }
    if (are_flat(nodes, job->count)) {
        for (int k = 0; ok && k < job->count; k++)
            ok = PyList_SetSlice(job->lists[k], PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, nodes[k]) == 0;
        return ok;
    }
    PyObject *keys = NULL, *children[MOST_SLOTS], *next[MOST_SLOTS];
    for (int k = 0; k < job->count; k++) children[k] = NULL;
    for (int k = 0; ok && k < job->count; k++)
        ok = (children[k] = children_of(nodes[k], &keys, k == 0)) &&
             PySequence_Size(children[k]) == PySequence_Size(children[0]);
    for (Py_ssize_t i = 0, size = ok ? PySequence_Size(children[0]) : 0; ok && i < size; i++) {
        /* Held, because comparing keys can run Python code that edits the tree. */
        for (int k = 0; k < job->count; k++) ok &= (next[k] = PySequence_GetItem(children[k], i)) != NULL;
        ok = ok && walk(job, next, depth + 1);
        for (int k = 0; k < job->count; k++) Py_XDECREF(next[k]);
    }
    for (int k = 0; k < job->count; k++) Py_XDECREF(children[k]);
    Py_XDECREF(keys);
    return ok;
}

int flatten_trees(PyObject *const *trees, PyObject *const *lists, int count) {
    int ok = walk(&(Walk){lists, count}, trees, 0);
    PyErr_Clear();
    return ok;
}
