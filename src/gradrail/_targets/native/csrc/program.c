/* Takes a step with a compiled program, from the trees to the next state, in one call. So Python
 * costs a small tree little, and Ctrl-C finds the step either whole or not begun. */
#include <stdlib.h>

#include "listing.h"
#include "scan.h"
#include "state.h"
#include "trees.h"

typedef struct {
    const Program *program;
    PyObject **lists; /* the leaves of each tree, or NULL for one that was not given */
    PyObject *callback, *memory, *odd;
    PyObject *by_rows; /* says whether the leaf at an index may be sparse, unless it is NULL */
    Listing **listings;
    size_t listed;
    double *arena;
    Operands operands;
    int is_pure; /* whether it writes only to new tensors, of which autograd knows nothing yet */
    Place place;
} Run;

/* Flattens the trees, some at a time. The first goes with each lot, which must be like it. */
static Outcome flatten_slots(Run *run, PyObject *trees) {
    const Word total = run->program->trees;
    PyObject *given[MOST_SLOTS], *lists[MOST_SLOTS];
    if (!(run->lists = calloc((size_t)total, sizeof *run->lists))) return PyErr_NoMemory(), FAILED;
    if (!(given[0] = PyList_GetItem(trees, 0))) return FAILED;
    Word tree = 1;
    do {
        int count = 1;
        Py_XDECREF(run->lists[0]);
        if (!(run->lists[0] = lists[0] = PyList_New(0))) return FAILED;
        for (; tree < total && count < MOST_SLOTS; tree++) {
            if (!(given[count] = PyList_GetItem(trees, tree))) return FAILED;
            if (given[count] == Py_None) continue;
            if (!(run->lists[tree] = lists[count++] = PyList_New(0))) return FAILED;
        }
        if (given[0] == Py_None || !flatten_trees(given, lists, count)) return DECLINED;
    } while (tree < total);
    return READY;
}

static const Word *sources_of(const Program *program, Word class) {
    return AT(program, Word, program->sources_at) + class * program->slots;
}

static Word role_of(const Program *program, Word tree) { return AT(program, Word, program->roles_at)[tree]; }

/* The leaves */

static int may_serve(PyObject *tensor, Word role) {
    if (role & MAY_REQUIRE_GRAD ? is_computed(tensor) : requires_grad(tensor)) return 0;
    return !(role & IS_WRITTEN && is_inference(tensor));
}

/* Describes a leaf whose gradient is sparse, if the program can do with its listed rows. */
static int describe_by_rows(Run *run, Word index, PyObject *const *tensors, int has_scales, Leaf *leaves) {
    if (!run->by_rows || !is_plain(tensors[0]) || !is_sparse(tensors[0])) return 0;
    PyObject *answer = PyObject_CallFunction(run->by_rows, "L", (long long)index);
    Py_XDECREF(answer);
    if (answer != Py_True) return 0;
    if (!run->listings) run->listings = malloc((size_t)run->program->count * sizeof *run->listings);
    if (!run->listings || !describe_listed(tensors, leaves, (size_t)run->program->slots)) return 0;
    run->listings[run->listed++] = leaves->listing;
    return !has_scales || leaves->listing->width % CODE_BLOCK == 0;
}

/* Describes a leaf's tensors, in the slots that its class has a use for. */
static Outcome describe_leaf(Run *run, Word index, Word class, Leaf *leaves) {
    const Program *program = run->program;
    const Word *formats = AT(program, Word, program->formats_at) + class * program->slots;
    const Word *sources = sources_of(program, class);
    PyObject *tensors[MOST_SLOTS];
    int has_scales = 0;
    for (Word slot = 0; slot < program->slots; slot++) {
        PyObject *list = run->lists[sources[slot]];
        tensors[slot] = NULL;
        if (slot && formats[slot] < 0) continue; /* the first has the shape, even if it is not read */
        if (!list || (tensors[slot] = PyList_GetItem(list, index)) == Py_None) return STALE;
        fetch_tensors(list, index);
        if (!run->is_pure && !may_serve(tensors[slot], role_of(program, sources[slot]))) return DECLINED;
        if (formats[slot] == SCALES) tensors[slot] = NULL;
        has_scales |= formats[slot] == SCALES;
    }
    const int must_be_in_order = role_of(program, 0) & MUST_BE_IN_ORDER;
    const int odd_flags = (program->rows_at >= 0 ? SCATTERED_ROWS : 0) | (must_be_in_order ? PERMUTED : 0);
    int flags = 0;
    const int is_dense = describe_alike(tensors, run->place, leaves, (size_t)program->slots, &flags);
    if (is_dense ? flags & odd_flags : !describe_by_rows(run, index, tensors, has_scales, leaves)) {
        if (PyErr_Occurred()) return FAILED;
        PyObject *number = PyLong_FromLongLong(index);
        int status = number && (run->odd || (run->odd = PyList_New(0))) ? PyList_Append(run->odd, number) : -1;
        Py_XDECREF(number);
        memset(leaves, 0, (size_t)program->slots * sizeof *leaves);
        return status < 0 ? FAILED : READY;
    }
    size_t size = 0; /* of a whole table, if the gradient is sparse */
    for (Word slot = !is_dense; has_scales && slot < program->slots; slot++)
        size = leaves[slot].size > size ? leaves[slot].size : size;
    for (Word slot = 0; slot < program->slots; slot++) {
        if (formats[slot] == SCALES) {
            PyObject *scales = PyList_GetItem(run->lists[sources[slot]], index);
            if (!describe_scales(scales, run->place, size, &leaves[slot])) return DECLINED;
        } else if (formats[slot] >= 0 && (Word)leaves[slot].format != formats[slot]) {
            return STALE;
        }
    }
    const Word rows = leaves->dims > 1 ? (Word)leaves->axis : 1;
    return program->rows_at < 0 || AT(program, Word, program->rows_at)[index] == rows ? READY : STALE;
}

/* A parameter that is listed twice keeps its state at its first place, so it must not be stepped
 * at a later one while that is idle. These are the idle ones so far. */
typedef struct {
    char **data;
    size_t count;
} Idle;

static void note_idle(const Run *run, Word index, Idle *idle) {
    const Word role = role_of(run->program, 1);
    PyObject *param = role & IS_WRITTEN && run->lists[1] ? PyList_GetItem(run->lists[1], index) : NULL;
    const Place place = {run->place.device_type, run->place.device_id, NO_TASK};
    Leaf leaf;
    int flags = 0;
    if (param && describe_alike(&param, place, &leaf, 1, &flags) && leaf.size) idle->data[idle->count++] = leaf.data;
}

static Outcome gather_into(Run *run, Batch *all, Idle *idle) {
    const Program *program = run->program;
    Operands *operands = &run->operands;
    Batch *batch = operands->batch;
    for (Word index = 0; index < program->count; index++) {
        const Word class = AT(program, Word, program->class_at)[index];
        const int is_present = class >= 0 && PyList_GetItem(run->lists[0], index) != Py_None;
        run->arena[program->present + index] = is_present;
        run->arena[program->sizes + index] = 0;
        if (!is_present) {
            note_idle(run, index, idle);
            continue;
        }
        Leaf *leaves = &all->leaves[all->count];
        Outcome outcome = describe_leaf(run, index, class, leaves);
        if (outcome != READY) return outcome;
        for (size_t i = 0; i < idle->count; i++)
            if (idle->data[i] == leaves[1].data) return DECLINED;
        Leaf visited = *leaves;
        if (visited.listing) visited.size = visited.listing->count * visited.listing->width;
        for (Word slot = 0; slot < program->slots; slot++) {
            const size_t bytes = leaves[slot].size ? bytes_of(leaves[slot].format, visited.size) : 0;
            operands->data[all->count++] = leaves[slot].data;
            operands->all_bytes += bytes;
            if (run->is_pure && role_of(program, sources_of(program, class)[slot]) & IS_WRITTEN)
                expect_writes(leaves[slot].data, bytes);
        }
        run->arena[program->sizes + index] = (double)visited.size;
        operands->indices[batch->count] = index;
        batch->leaves[batch->count++] = visited;
        batch->size += visited.size;
        batch->bytes += bytes_of(visited.format, visited.size);
    }
    return batch->count && !run->odd && (run->is_pure || !batch_overlaps(all)) ? READY : DECLINED;
}

static Outcome gather(Run *run) {
    const size_t count = (size_t)run->program->count, tensors = count * (size_t)run->program->slots;
    if ((size_t)PyList_Size(run->lists[0]) != count) return STALE;
    Batch *batch = malloc(sizeof(Batch) + count * (sizeof(Leaf) + sizeof(Word)) + tensors * sizeof(char *));
    Batch *all = malloc(sizeof(Batch) + tensors * sizeof(Leaf) + count * sizeof(char *));
    Outcome outcome = FAILED;
    free(run->operands.batch);
    run->operands = (Operands){.batch = batch};
    if (batch && all) {
        *batch = *all = (Batch){0};
        run->operands.indices = (Word *)(batch->leaves + count);
        run->operands.data = (char **)(run->operands.indices + count);
        outcome = gather_into(run, all, &(Idle){(char **)(all->leaves + tensors), 0});
    } else {
        PyErr_NoMemory();
    }
    free(all);
    return outcome;
}

/* The single values */

static Outcome read_inputs(const Run *run, PyObject *inputs) {
    const Vector *vectors = AT(run->program, Vector, run->program->inputs_at);
    for (Word i = 0; i < run->program->inputs; i++) {
        PyObject *given = PyList_GetItem(inputs, i);
        if (!given) return FAILED;
        if (PyFloat_Check(given) && vectors[i].length == 1) {
            run->arena[vectors[i].value] = PyFloat_AsDouble(given);
            continue;
        }
        Outcome outcome = read_tensor(given, run->place.task, &vectors[i], run->arena, &(char *){NULL});
        if (outcome != READY) return outcome;
    }
    return READY;
}

static PyObject *exports_of(const Run *run) {
    const Vector *vectors = AT(run->program, Vector, run->program->exports_at);
    PyObject *exports = PyTuple_New(run->program->exports);
    for (Word i = 0; exports && i < run->program->exports; i++) {
        const double *values = run->arena + vectors[i].value;
        PyObject *export = vectors[i].dims ? tensor_of(&vectors[i], values) : PyFloat_FromDouble(*values);
        if (!export || PyTuple_SetItem(exports, i, export) < 0) Py_CLEAR(exports);
    }
    return exports;
}

/* The steps */

/* Tells autograd of the writes to some slots of each class or, given none, to the first slot. */
static int mark_written(const Run *run, const uint32_t *slots) {
    const Word *classes = AT(run->program, Word, run->program->class_at);
    for (Word slot = 0; slot < run->program->slots; slot++) {
        for (size_t i = 0; i < run->operands.batch->count; i++) {
            const Word index = run->operands.indices[i];
            if (slots ? !(slots[classes[index]] >> slot & 1) : slot > 0) continue;
            PyObject *list = run->lists[sources_of(run->program, classes[index])[slot]];
            fetch_tensors(list, index);
            if (increment_version(PyList_GetItem(list, index)) < 0) return -1;
        }
    }
    return 0;
}

static Outcome take_pass(Run *run, const Pass *pass) {
    const Program *program = run->program;
    uint32_t *slots = malloc(((size_t)program->classes + 1) * sizeof *slots), any = 0;
    if (!slots) return PyErr_NoMemory(), FAILED;
    for (Word class = 0; class < program->classes; class++)
        any |= slots[class] = written_by(program, pass, class, run->arena);
    /* The versions go first, while the tensors' headers are still in the cache. */
    int status = any && !run->is_pure ? mark_written(run, slots) : 0;
    free(slots);
    Batch *batch = run->operands.batch;
    if (any) batch->bytes = run->operands.all_bytes; /* which say how many threads are worth waking */
    if (status == 0) RUN(status, batch, run_pass(program, pass, &run->operands, run->arena, threads));
    return status < 0 || (status > 0 && mark_written(run, NULL) < 0) ? FAILED : READY;
}

static Outcome take_steps(Run *run) {
    const Step *steps = AT(run->program, Step, run->program->steps_at);
    Outcome outcome = READY;
    for (const Step *step = steps; outcome == READY && step < steps + run->program->steps; step++) {
        if (step->operation == VALUE_pass) {
            outcome = take_pass(run, AT(run->program, Pass, step->result));
        } else if (step->operation != VALUE_call) {
            outcome = run_step(step, run->arena) ? READY : DECLINED;
        } else {
            PyObject *done = PyObject_CallFunction(run->callback, "LO", (long long)step->result, run->memory);
            outcome = !done ? FAILED : done == Py_True ? READY : DECLINED;
            Py_XDECREF(done);
        }
    }
    return outcome;
}

static Outcome make_arena(Run *run, PyObject *constants) {
    run->memory = PyByteArray_FromStringAndSize(NULL, run->program->arena * (Py_ssize_t)sizeof(double));
    if (!run->memory) return FAILED;
    run->arena = (double *)PyByteArray_AsString(run->memory);
    if (constants) memcpy(run->arena, PyBytes_AsString(constants), (size_t)PyBytes_Size(constants));
    return READY;
}

/* What `run` and `evaluate` return for a step that is not taken. */
static PyObject *refusal(const Run *run, Outcome outcome) {
    return outcome == FAILED ? NULL : Py_NewRef(outcome == STALE ? Py_False : run->odd ? run->odd : Py_None);
}

static void release_run(Run *run) {
    for (Word tree = 0; run->lists && tree < run->program->trees; tree++) Py_XDECREF(run->lists[tree]);
    free(run->lists);
    for (size_t i = 0; i < run->listed; i++) free_listing(run->listings[i]);
    free(run->listings);
    Py_XDECREF(run->memory);
    Py_XDECREF(run->odd);
    free(run->operands.batch);
}

DEFINE(run) {
    Run run = {.place = ON_THE_CPU};
    State state = {.program = NULL};
    PyObject *words, *constants, *trees, *root, *inputs, *result = NULL;
    int overwrites;
    if (!PyArg_ParseTuple(args, "(SSO!O)OO!OO!p", &words, &constants, &PyTuple_Type, &state.keys, &run.callback,
                          &run.by_rows, &PyList_Type, &trees, &root, &PyList_Type, &inputs, &overwrites))
        return NULL;
    state.program = run.program = (const Program *)PyBytes_AsString(words);
    Outcome outcome = flatten_slots(&run, trees);
    if (outcome == DECLINED) result = Py_NewRef(Py_NotImplemented);
    if (outcome == READY) outcome = make_arena(&run, constants);
    if (outcome == READY) outcome = read_state(&state, root, run.arena, overwrites);
    if (outcome == READY) outcome = read_inputs(&run, inputs);
    if (outcome == READY) outcome = gather(&run);
    if (outcome == READY) outcome = take_steps(&run);
    if (outcome == READY) {
        PyObject *next = write_state(&state, run.arena, overwrites);
        result = next ? Py_BuildValue("NN", next, exports_of(&run)) : NULL;
    } else if (!result) {
        result = refusal(&run, outcome);
    }
    release_state(&state);
    release_run(&run);
    return result;
}

/* Runs a pure program for each task, and writes its exports to the memory at `targets`. */
static Outcome take_tasks(Run *run, PyObject *inputs, Word tasks, char *const *targets) {
    const Vector *exports = AT(run->program, Vector, run->program->exports_at);
    Outcome outcome = READY;
    const Word first = tasks == NO_TASK ? NO_TASK : 0, end = tasks == NO_TASK ? NO_TASK + 1 : tasks;
    for (run->place.task = first; outcome == READY && run->place.task < end; run->place.task++) {
        outcome = read_inputs(run, inputs);
        if (outcome == READY) outcome = gather(run);
        if (outcome == READY) outcome = take_steps(run);
        for (Word i = 0; outcome == READY && i < run->program->exports; i++)
            write_vector(&exports[i], run->arena + exports[i].value, run->place.task, targets[i]);
    }
    return outcome;
}

DEFINE(evaluate) {
    Run run = {.is_pure = 1, .place = ON_THE_CPU};
    PyObject *words, *constants, *keys, *lists, *inputs;
    long long tasks;
    if (!PyArg_ParseTuple(args, "(SSOO)O!O!L", &words, &constants, &keys, &run.callback, &PyList_Type, &lists,
                          &PyList_Type, &inputs, &tasks))
        return NULL;
    const Program *program = run.program = (const Program *)PyBytes_AsString(words);
    char **targets = malloc(((size_t)program->exports + 1) * sizeof *targets);
    PyObject *result = targets ? PyTuple_New(program->exports) : PyErr_NoMemory();
    Outcome outcome = result ? flatten_slots(&run, lists) : FAILED;
    for (Word i = 0; outcome == READY && i < program->exports; i++) {
        PyObject *tensor = new_vector(AT(program, Vector, program->exports_at) + i, tasks, &targets[i]);
        if (!tensor || PyTuple_SetItem(result, i, tensor) < 0) outcome = FAILED;
    }
    if (outcome == READY) outcome = make_arena(&run, constants);
    if (outcome == READY) outcome = take_tasks(&run, inputs, tasks, targets);
    if (outcome != READY) {
        Py_XDECREF(result);
        result = refusal(&run, outcome);
    }
    free(targets);
    release_run(&run);
    return result;
}

/* Each leaf's size or -1, and its address in each tree. It also tells autograd of the writes. */
static PyObject *located(const Run *run) {
    const Program *program = run->program;
    const Operands *operands = &run->operands;
    const size_t count = (size_t)program->count, slots = (size_t)program->slots, trees = (size_t)program->trees;
    Word *sizes = calloc(count * (1 + trees), sizeof *sizes), *addresses = sizes + count;
    if (!sizes) return PyErr_NoMemory();
    for (size_t index = 0; index < count; index++) sizes[index] = -1;
    int status = 0;
    for (size_t i = 0; i < operands->batch->count; i++) {
        const Word index = operands->indices[i], class = AT(program, Word, program->class_at)[index];
        const Word *formats = AT(program, Word, program->formats_at) + (size_t)class * slots;
        sizes[index] = (Word)operands->batch->leaves[i].size;
        for (size_t slot = 0; slot < slots; slot++) {
            const Word tree = sources_of(program, class)[slot];
            if (slot && formats[slot] < 0) continue;
            addresses[(size_t)index * trees + (size_t)tree] = (Word)(uintptr_t)operands->data[i * slots + slot];
            if (status == 0 && formats[slot] >= 0 && role_of(program, tree) & IS_WRITTEN)
                status = increment_version(PyList_GetItem(run->lists[tree], index));
        }
    }
    const Py_ssize_t bytes = (Py_ssize_t)(count * sizeof *sizes);
    PyObject *result = status < 0 ? NULL : Py_BuildValue("y#y#", sizes, bytes, addresses, bytes * (Py_ssize_t)trees);
    free(sizes);
    return result;
}

DEFINE(locate) {
    Run run = {.place = ON_THE_CPU};
    PyObject *words, *trees, *sample, *owner, *result = NULL;
    View view;
    if (!PyArg_ParseTuple(args, "SO!O", &words, &PyList_Type, &trees, &sample)) return NULL;
    if (!is_plain(sample) || !view_of(sample, &view, &owner)) Py_RETURN_NONE;
    run.place = (Place){view.device_type, view.device_id, NO_TASK};
    Py_XDECREF(owner);
    run.program = (const Program *)PyBytes_AsString(words);
    Outcome outcome = flatten_slots(&run, trees);
    if (outcome == DECLINED) result = Py_NewRef(Py_NotImplemented);
    if (outcome == READY) outcome = make_arena(&run, NULL);
    if (outcome == READY) outcome = gather(&run);
    if (!result) result = outcome == READY ? located(&run) : refusal(&run, outcome);
    release_run(&run);
    return result;
}

#define AS_TEXT(name, loop) #name " "

DEFINE(operations) {
    (void)args;
    return Py_BuildValue("ssiii", VALUE_OPERATIONS(AS_TEXT), TILE_OPERATIONS(AS_TEXT), MOST_SLOTS,
                         MOST_REGISTERS, MOST_SINGLES);
}
