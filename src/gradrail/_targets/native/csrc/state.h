/* Reads a program's fields from a nested state, and writes them back. */
#ifndef GRADRAIL_STATE_H
#define GRADRAIL_STATE_H

#include "functions.h"
#include "program.h"

/* Why a step cannot be taken. Nothing has been written in any of these cases. */
typedef enum { FAILED = -1, READY, DECLINED, STALE } Outcome;

typedef struct {
    PyObject *tensor;
    char *data;
} Held;

typedef struct {
    const Program *program;
    PyObject *keys;
    PyObject **containers, **copies; /* a copy belongs to its parent's, and the first to us */
    Held *fields;
} State;

/* Fills a vector of the arena from a small CPU tensor, or from one task's slice of it. */
Outcome read_tensor(PyObject *tensor, Word task, const Vector *vector, double *arena, char **data);
/* A new tensor with room for a vector of each task, and with at most one dimension. */
PyObject *new_vector(const Vector *vector, Word tasks, char **data);
/* Writes one task's values into what `new_vector` has made. */
void write_vector(const Vector *vector, const double *values, Word task, char *data);

/* `state` must start as zeros but for the first two members, and be released whatever happens. */
Outcome read_state(State *state, PyObject *root, double *arena, int overwrites);
/* The next state. Unless it `overwrites`, that has new tensors and containers where it differs. */
PyObject *write_state(State *state, const double *arena, int overwrites);
void release_state(State *state);
/* A new tensor with some values. */
PyObject *tensor_of(const Vector *vector, const double *values);

#endif
