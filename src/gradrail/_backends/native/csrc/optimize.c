/* The optimizers of the fusion table. Whatever is unusual gives None before anything is written. */
#include "fused.h"

#include <math.h>
#include <stdlib.h>

enum { GRAD, PARAM, FIRST, SECOND, ROLES };

typedef struct {
    PyObject *coupled, *decoupled, *rate; /* floats, or dicts of them by index */
    double eps, eps_root;
    Formula formula;
    PyObject *lists[ROLES]; /* NULL where the step has none */
    Batch *all;
    char **idle; /* the parameters so far that have no gradient */
    size_t idle_count;

    /* These have an entry for each gradient that is not None. */
    Batch *grads;
    Partners *partners;
    Py_ssize_t *indices;
} Step;

static int number_for(PyObject *given, Py_ssize_t index, double *number) {
    if (PyDict_CheckExact(given)) {
        PyObject *key = PyLong_FromSsize_t(index);
        given = key ? PyDict_GetItem(given, key) : NULL;
        Py_XDECREF(key);
    }
    if (!given || !PyFloat_Check(given)) return 0;
    *number = PyFloat_AsDouble(given);
    return 1;
}

static int is_output(const Step *step, int role) { return role == (step->formula.apply ? PARAM : GRAD); }

/* Whether a tensor can play its role. */
static int admit(const Step *step, int role, PyObject *tensor, Format format, Format of_gradient) {
    if (format != (role >= FIRST && of_gradient != F64 ? F32 : of_gradient)) return 0;
    if (role == PARAM ? is_computed(tensor) : requires_grad(tensor)) return 0;
    return !(is_output(step, role) && is_inference(tensor));
}

/* Whether a parameter is also listed earlier without a gradient, where its state then is. */
static int is_tied_to_an_idle_one(const Step *step, const Leaf *param) {
    for (size_t i = 0; i < step->idle_count; i++)
        if (step->idle[i] == param->data) return 1;
    return 0;
}

static void note_idle(Step *step, PyObject *param) {
    Leaf leaf;
    if (step->formula.apply && describe_alike(&param, &leaf, 1) && leaf.size)
        step->idle[step->idle_count++] = leaf.data;
}

static int gather(Step *step, Py_ssize_t length) {
    Batch *grads = step->grads, *all = step->all;
    for (Py_ssize_t index = 0; index < length; index++) {
        PyObject *tensors[ROLES];
        for (int role = 0; role < ROLES; role++) {
            tensors[role] = step->lists[role] ? PyList_GetItem(step->lists[role], index) : NULL;
            if (tensors[role]) fetch_tensors(step->lists[role], index);
        }
        if (tensors[GRAD] == Py_None) {
            note_idle(step, tensors[PARAM]);
            continue;
        }
        Leaf *leaves = &all->leaves[all->count];
        if (!describe_alike(tensors, leaves, ROLES) || is_tied_to_an_idle_one(step, &leaves[PARAM])) return 0;
        for (int role = 0; role < ROLES; role++) {
            if (tensors[role] && !admit(step, role, tensors[role], leaves[role].format, leaves->format))
                return 0;
            all->bytes += leaves[role].size * format_size(leaves[role].format);
        }
        Partners *with = &step->partners[grads->count];
        *with = (Partners){leaves[PARAM].data, leaves[FIRST].data, leaves[SECOND].data, .eps = step->eps};
        if (!number_for(step->coupled, index, &with->coupled) ||
            !number_for(step->decoupled, index, &with->decoupled) ||
            !number_for(step->rate, index, &with->rate))
            return 0;
        step->indices[grads->count] = index;
        grads->leaves[grads->count++] = leaves[GRAD];
        grads->size += leaves->size;
        grads->bytes += leaves->size * format_size(leaves->format);
        all->count += ROLES;
    }
    return grads->count && !batch_overlaps(all);
}

/* Advances each leaf's count, and corrects its moments for their bias at that count. */
static void correct_biases(Step *step, int64_t *counts) {
    double first = 0, second = 0;
    int64_t known = 0;
    for (size_t i = 0; i < step->grads->count; i++) {
        int64_t count = ++counts[step->indices[i]];
        if (count != known) {
            first = 1 - pow(step->formula.b1, (double)count);
            second = 1 - pow(step->formula.b2, (double)count);
            known = count;
        }
        step->partners[i].eps = step->eps * sqrt(second);
        step->partners[i].eps_root = step->eps_root * second;
        step->partners[i].gain = sqrt(second) / first;
    }
}

/* Replaces each part's fields by the next ones. */
static int count_steps(Step *step, PyObject *parts, size_t length) {
    int64_t *counts = NULL;
    for (Py_ssize_t i = 0; i < PyList_Size(parts); i++) {
        PyObject *fields = PyList_GetItem(parts, i);
        int is_adam = PyDict_CheckExact(fields) && PyDict_Size(fields) > 1;
        PyObject *next = after_a_step(fields, is_adam ? &counts : NULL, length);
        if (!next || PyList_SetItem(parts, i, next) < 0) return 0;
    }
    if (counts) correct_biases(step, counts);
    return (step->formula.kind == ADAM) == (counts != NULL);
}

static int mark_written(const Step *step) {
    for (int role = 0; role < ROLES; role++) {
        PyObject *list = role >= FIRST || is_output(step, role) ? step->lists[role] : NULL;
        for (size_t i = 0; list && i < step->grads->count; i++) {
            fetch_tensors(list, step->indices[i]);
            if (increment_version(PyList_GetItem(list, step->indices[i])) < 0) return -1;
        }
    }
    return 0;
}

static PyObject *run(Step *step, PyObject *parts, Clip *clip) {
    Py_ssize_t length = PyList_Size(step->lists[GRAD]);
    step->grads = calloc(1, sizeof(Batch) + (size_t)length * sizeof(Leaf));
    step->all = malloc(sizeof(Batch) + ROLES * (size_t)length * sizeof(Leaf));
    step->partners = malloc(((size_t)length + 1) * sizeof *step->partners);
    step->indices = malloc(((size_t)length + 1) * sizeof *step->indices);
    step->idle = malloc(((size_t)length + 1) * sizeof *step->idle);
    if (!step->grads || !step->all || !step->partners || !step->indices || !step->idle)
        return PyErr_NoMemory();
    *step->all = (Batch){0};
    if (!gather(step, length) || !count_steps(step, parts, (size_t)length)) return declined();
    PyObject *result = clip->limit == Py_None ? Py_NewRef(Py_True) : decide(step->grads, clip);
    if (!result || result == Py_None) return result;
    if (clip->skipped) {
        Py_DECREF(result);
        return declined();
    }
    step->formula.factor[0] *= clip->factor;
    step->grads->bytes = step->all->bytes; /* which say how many threads are worth waking */
    /* The versions go first, while the tensors' headers are still in the cache. */
    int status = mark_written(step);
    if (status == 0)
        RUN(status, step->grads, batch_optimize(step->grads, step->partners, &step->formula, threads));
    if (status < 0) Py_CLEAR(result);
    return result;
}

static int is_zero(PyObject *given) { return PyFloat_Check(given) && PyFloat_AsDouble(given) == 0; }

/* Flattens the trees that the formula needs. Parameters that it does not need must still be alike. */
static int flatten_needed(Step *step, PyObject *const trees[ROLES], PyObject *lists[ROLES]) {
    const Formula *formula = &step->formula;
    const int needed[ROLES] = {1, formula->apply || !is_zero(step->coupled) || !is_zero(step->decoupled),
                               formula->kind & (TRACE | ADAM | LION), formula->kind & (RMS | ADAM)};
    PyObject *given[ROLES];
    int count = 0;
    for (int role = 0; role < ROLES; role++) {
        if (!needed[role] && trees[role] == Py_None) continue;
        if (!(lists[count] = PyList_New(0))) return -1;
        step->lists[role] = needed[role] ? lists[count] : NULL;
        given[count++] = trees[role];
    }
    return flatten_trees(given, lists, count, 1);
}

DEFINE(optimize) {
    Step step = {.all = NULL};
    Formula *formula = &step.formula;
    Clip clip = {.factor = 1};
    PyObject *trees[ROLES], *lists[ROLES] = {NULL}, *parts, *given[5], *result = NULL;
    double nesterov, *numbers[5] = {&formula->b1, &formula->b2, &step.eps, &step.eps_root, &nesterov};
    int kind;
    if (!PyArg_ParseTuple(args, "(OOOO)O!(iOOOOOOOO)p(dd)dOO", &trees[0], &trees[1], &trees[2], &trees[3],
                          &PyList_Type, &parts, &kind, &given[0], &given[1], &given[2], &given[3],
                          &given[4], &step.coupled, &step.decoupled, &step.rate, &formula->apply,
                          &formula->factor[0], &formula->factor[1], &clip.p, &clip.limit, &clip.fields))
        return NULL;
    for (int i = 0; i < 5; i++)
        if (!number_for(given[i], 0, numbers[i])) return declined();
    formula->kind = (Kind)kind;
    formula->nesterov = nesterov != 0;
    int status = flatten_needed(&step, trees, lists);
    if (status == 0) result = Py_NewRef(Py_NotImplemented);
    if (status > 0) result = run(&step, parts, &clip);
    for (int role = 0; role < ROLES; role++) Py_XDECREF(lists[role]);
    free(step.grads);
    free(step.all);
    free(step.partners);
    free(step.indices);
    free(step.idle);
    return result;
}
