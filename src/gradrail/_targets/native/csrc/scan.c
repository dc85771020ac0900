#include "scan.h"

#include <stdlib.h>

#include "listing.h"

/* Whether the entries fill one run of memory, in any order of the axes. */
static int is_dense(const View *view, size_t size) {
    int64_t filled = 1;
    if (!view->strides || size == 0) return 1;
    while ((size_t)filled < size) {
        int axis = view->dims - 1;
        while (axis >= 0 && (view->shape[axis] == 1 || view->strides[axis] != filled)) axis--;
        if (axis < 0) return 0;
        filled *= view->shape[axis];
    }
    return 1;
}

static int is_permuted(const View *view) {
    int64_t filled = 1;
    for (int axis = view->dims - 1; view->strides && axis >= 0; filled *= view->shape[axis--])
        if (view->shape[axis] != 1 && view->strides[axis] != filled) return 1;
    return 0;
}

static int leaf_of_view(const View *view, Leaf *leaf, int *flags) {
    if (view->lanes != 1) return 0;
    if (view->code == DL_BFLOAT && view->bits == 16)
        leaf->format = BF16;
    else if (view->code == DL_FLOAT && view->bits >= 16 && view->bits <= 64)
        leaf->format = view->bits == 16 ? F16 : view->bits == 32 ? F32 : F64;
    else if (view->code == DL_UINT && view->bits == 8)
        leaf->format = U8;
    else
        return 0;
    leaf->dims = view->dims;
    leaf->axis = view->dims ? (size_t)view->shape[0] : 1;
    leaf->size = 1;
    for (int axis = 0; axis < view->dims; axis++) leaf->size *= (size_t)view->shape[axis];
    leaf->data = NULL;
    leaf->listing = NULL;
    if (leaf->size == 0) return 1;
    if (!view->data) return 0;
    leaf->data = (char *)view->data + view->byte_offset;
    if (leaf->axis > 1 && view->strides && (size_t)view->strides[0] * leaf->axis != leaf->size)
        *flags |= SCATTERED_ROWS;
    return !((uintptr_t)leaf->data & (format_size(leaf->format) - 1)) && is_dense(view, leaf->size);
}

/* The view is good until `*owner` is released. */
static int look_at(PyObject *tensor, Place place, View *view, PyObject **owner, Leaf *leaf, int *flags) {
    return is_plain(tensor) && !is_sparse(tensor) && view_of(tensor, view, owner) &&
           view->device_type == place.device_type &&
           (place.device_type == DL_CPU || view->device_id == place.device_id) && select_task(view, place.task) &&
           leaf_of_view(view, leaf, flags) && !is_negative_view(tensor);
}

static int describe(PyObject *tensor, Leaf *leaf, int *flags) {
    View view;
    PyObject *owner = NULL;
    int ok = look_at(tensor, ON_THE_CPU, &view, &owner, leaf, flags) && leaf->format < FORMATS;
    Py_XDECREF(owner);
    return ok;
}

static int lie_alike(const View *a, const View *b, size_t size) {
    int alike = a->dims == b->dims && !a->strides == !b->strides;
    for (int axis = 0; alike && axis < a->dims; axis++)
        alike = a->shape[axis] == b->shape[axis] &&
                (!size || !a->strides || a->shape[axis] == 1 || a->strides[axis] == b->strides[axis]);
    return alike;
}

int describe_alike(PyObject *const *tensors, Place place, Leaf *leaves, size_t count, int *flags) {
    View model, view;
    PyObject *model_owner = NULL;
    int ok = look_at(tensors[0], place, &model, &model_owner, &leaves[0], flags) && leaves->format < FORMATS;
    if (ok && leaves->size && is_permuted(&model)) *flags |= PERMUTED;
    for (size_t i = 1; ok && i < count; i++) {
        PyObject *owner = NULL;
        leaves[i] = (Leaf){.data = NULL};
        if (!tensors[i]) continue;
        ok = look_at(tensors[i], place, &view, &owner, &leaves[i], flags) &&
             lie_alike(&model, &view, leaves[0].size);
        Py_XDECREF(owner);
    }
    Py_XDECREF(model_owner);
    return ok;
}

int describe_scales(PyObject *tensor, Place place, size_t entries, Leaf *leaf) {
    int flags = 0;
    return describe_alike(&tensor, place, leaf, 1, &flags) && !(flags & PERMUTED) && leaf->format == F32 &&
           leaf->size == (entries + CODE_BLOCK - 1) / CODE_BLOCK;
}

/* The rows of a gradient's table, or -1 if that is not the shape of `table`, which may be NULL. */
static Py_ssize_t length_of(PyObject *gradient, PyObject *table) {
    PyObject *shape = PyObject_GetAttrString(gradient, "shape");
    PyObject *other = shape && table ? PyObject_GetAttrString(table, "shape") : NULL;
    const int fits = shape && (!table || (other && PyObject_RichCompareBool(shape, other, Py_EQ) == 1));
    const Py_ssize_t length = fits ? PyLong_AsSsize_t(PyTuple_GetItem(shape, 0)) : -1;
    Py_XDECREF(shape);
    Py_XDECREF(other);
    PyErr_Clear();
    return length;
}

static int describe_stored(PyObject *pair, Stored *stored) {
    View view;
    PyObject *owner = NULL;
    int flags = 0;
    const int ok = describe_alike(&(PyObject *){PyTuple_GetItem(pair, 1)}, ON_THE_CPU, &stored->values, 1, &flags) &&
                   !(flags & PERMUTED) && view_of(PyTuple_GetItem(pair, 0), &view, &owner) && view.bits == 64 &&
                   view.dims == 2 && view.shape[0] == 1 && (size_t)view.shape[1] == stored->values.axis;
    if (ok) {
        stored->indices = view.shape[1] ? (const int64_t *)(void *)((char *)view.data + view.byte_offset) : NULL;
        stored->stride = view.strides ? view.strides[1] : 1;
    }
    Py_XDECREF(owner);
    return ok;
}

int describe_listed(PyObject *const *tensors, Leaf *leaves, size_t count) {
    size_t first = 1;
    while (first < count && !tensors[first]) leaves[first++] = (Leaf){.data = NULL};
    const Leaf *table = first < count ? &leaves[first] : NULL;
    int flags = 0;
    if (table && !describe_alike(tensors + first, ON_THE_CPU, leaves + first, count - first, &flags)) return 0;
    if (flags & PERMUTED) return 0;
    /* The gradient keeps the memory of these two alive. */
    PyObject *pair = stored_in(tensors[0]);
    Stored stored;
    const int is_usual = pair && describe_stored(pair, &stored);
    const Py_ssize_t length = is_usual ? length_of(tensors[0], table ? tensors[first] : NULL) : -1;
    Py_XDECREF(pair);
    if (length < 0 || !are_in_range(&stored, (size_t)length)) return 0;
    if (table && stored.values.size * table->axis != table->size * stored.values.axis) return 0;
    leaves[0] = stored.values;
    return (leaves[0].listing = new_listing(&stored, (size_t)length, count)) != NULL;
}

int are_writable(PyObject *list) {
    const Py_ssize_t length = PyList_Size(list);
    Batch *batch = malloc(sizeof *batch + (size_t)length * sizeof(Leaf));
    int ok = batch != NULL, flags = 0;
    if (ok) *batch = (Batch){0};
    for (Py_ssize_t i = 0; ok && i < length; i++) {
        fetch_tensors(list, i);
        PyObject *tensor = PyList_GetItem(list, i);
        if (tensor == Py_None) continue;
        ok = describe(tensor, &batch->leaves[batch->count++], &flags) && !is_inference(tensor);
    }
    /* Running out of memory here only makes the caller look more closely. */
    ok = ok && !batch_overlaps(batch);
    free(batch);
    return ok;
}
