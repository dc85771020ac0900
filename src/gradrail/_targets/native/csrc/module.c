/* The Python face of the extension. ../_kernels.pyi documents each function. */
#include "functions.h"

#include "kernels.h"
#include "scan.h"

static DEFINE(setup) {
    PyObject *hooks, *shortcuts;
    unsigned long long parallel, thread_number, team_size;
    if (!PyArg_ParseTuple(args, "OO(KKK)", &hooks, &shortcuts, &parallel, &thread_number, &team_size))
        return NULL;
    if (meet_torch(hooks, shortcuts) < 0) return NULL;
    borrow_pool((Pool){(void (*)(void (*)(void *), void *, unsigned, unsigned))(uintptr_t)parallel,
                       (int (*)(void))(uintptr_t)thread_number, (int (*)(void))(uintptr_t)team_size});
    Py_RETURN_NONE;
}

#define AS_NAME(name, loop) #name,

static DEFINE(borrow) {
    static const char *const names[] = {BORROWED(AS_NAME)};
    PyObject *find;
    if (!PyArg_ParseTuple(args, "O", &find)) return NULL;
    for (int k = 0; k < 4 * BORROWED_COUNT; k++) {
        const int name = k / 4, is_wide = k & 1, is_double = k >> 1 & 1;
        PyObject *found = PyObject_CallFunction(find, "sii", names[name], is_wide, is_double);
        const unsigned long long address = found ? PyLong_AsUnsignedLongLong(found) : 0;
        Py_XDECREF(found);
        if (PyErr_Occurred()) return NULL;
        borrowed_functions[is_wide][is_double][name] = (AnyFunction)(uintptr_t)address;
    }
    Py_RETURN_NONE;
}

static DEFINE(choose_simd) {
    const char *widest = NULL;
    if (!PyArg_ParseTuple(args, "|z", &widest)) return NULL;
    return PyUnicode_FromString(choose_kernels(widest));
}

static DEFINE(are_writable) {
    PyObject *list;
    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &list)) return NULL;
    return PyBool_FromLong(are_writable(list));
}

#define FUNCTION(name) {#name, py_##name, METH_VARARGS, NULL}

static PyMethodDef functions[] = {
    FUNCTION(setup),
    FUNCTION(borrow),
    FUNCTION(choose_simd),
    FUNCTION(are_writable),
    FUNCTION(scalar),
    FUNCTION(operations),
    FUNCTION(run),
    FUNCTION(evaluate),
    FUNCTION(locate),
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModule_Create(&definition); }
