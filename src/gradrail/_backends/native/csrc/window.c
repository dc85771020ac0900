/* Statistics of a ring of norms. ../../window.py states the same in torch operations. */
#include "functions.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "scan.h"

/* Moves the entries below `pivot`, or also those equal to it, to the front, and counts them. */
static size_t partition(double *x, size_t n, double pivot, int or_equal) {
    size_t front = 0;
    for (size_t i = 0; i < n; i++) {
        double entry = x[i];
        x[i] = x[front];
        x[front] = entry;
        front += (size_t)((entry < pivot) | (or_equal & (entry == pivot)));
    }
    return front;
}

/* Puts the entry of that rank in its sorted place, with none smaller after it. The pivots are
 * pseudo-random: the middle entry is the worst one where the norms rise and then fall. */
static void select_rank(double *x, size_t n, size_t rank) {
    for (uint64_t random = n; n > 1;) {
        random = random * 6364136223846793005u + 1442695040888963407u; /* Knuth's MMIX */
        double pivot = x[(random >> 32) % n];
        size_t below = partition(x, n, pivot, 0);
        if (rank < below) {
            n = below;
            continue;
        }
        size_t settled = below ? below : partition(x, n, pivot, 1);
        if (rank < settled || !settled) return;
        x += settled;
        n -= settled;
        rank -= settled;
    }
}

/* The ring's entries, given its length, if `filled` of them is a number that makes sense. */
static double *entries_of(PyObject *ring, Py_ssize_t length, Py_ssize_t filled) {
    if (filled > 0 && filled <= length) return doubles_of(ring, (size_t)length);
    PyErr_SetString(PyExc_ValueError, "the state's count does not fit its window");
    return NULL;
}

DEFINE(ring_set) {
    PyObject *ring;
    Py_ssize_t length, slot;
    double value, *x;
    if (!PyArg_ParseTuple(args, "Onnd", &ring, &length, &slot, &value) ||
        !(x = entries_of(ring, length, slot + 1)))
        return NULL;
    x[slot] = value;
    Py_RETURN_NONE;
}

DEFINE(ring_quantile) {
    PyObject *ring;
    Py_ssize_t length, filled;
    double quantile, *x, *copy;
    if (!PyArg_ParseTuple(args, "Onnd", &ring, &length, &filled, &quantile) ||
        !(x = entries_of(ring, length, filled)))
        return NULL;
    size_t n = (size_t)filled;
    if (!(copy = malloc(n * sizeof *copy))) return PyErr_NoMemory();
    memcpy(copy, x, n * sizeof *copy);
    double position = fmin(fmax(quantile, 0), 1) * (double)(n - 1), above = INFINITY;
    size_t rank = (size_t)position;
    select_rank(copy, n, rank);
    for (size_t i = rank + 1; i < n; i++) above = copy[i] < above ? copy[i] : above;
    double below = copy[rank], part = position - (double)rank;
    free(copy);
    return PyFloat_FromDouble(part > 0 ? below + (above - below) * part : below);
}

DEFINE(ring_moments) {
    PyObject *ring;
    Py_ssize_t length, n;
    double *x, widest = 0, middle = 0, squares = 0;
    if (!PyArg_ParseTuple(args, "Onn", &ring, &length, &n) || !(x = entries_of(ring, length, n)))
        return NULL;
    for (Py_ssize_t i = 0; i < n; i++) widest = fabs(x[i] - x[0]) > widest ? fabs(x[i] - x[0]) : widest;
    if (widest == 0) return Py_BuildValue("dd", x[0], 0.0);
    for (Py_ssize_t i = 0; i < n; i++) middle += (x[i] - x[0]) / widest;
    middle /= (double)n;
    for (Py_ssize_t i = 0; i < n; i++) squares += pow((x[i] - x[0]) / widest - middle, 2);
    return Py_BuildValue("dd", x[0] + middle * widest, sqrt(squares / (double)(n - 1)) * widest);
}
