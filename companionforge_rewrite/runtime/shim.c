/* The little of the runtime that cannot be Python: the symbol that onnxruntime looks for in a
 * custom-op library, a kernel destructor that is safe while the interpreter shuts down, and access
 * to tensors, which through cffi takes longer than a small kernel does. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

typedef void *Status; /* null for success */
typedef struct { void **(*GetApi)(uint32_t version); } OrtApiBase;

/* binding.py reads these as soon as the library is registered, and adds the ops itself. */
Py_EXPORTED_SYMBOL void *session_options;
Py_EXPORTED_SYMBOL void **ort_api;

Py_EXPORTED_SYMBOL Status RegisterCustomOps(void *options, const OrtApiBase *base) {
    session_options = options;
    ort_api = base->GetApi(24);
    return NULL;
}

/* A kernel is a reference to a Python object. */
Py_EXPORTED_SYMBOL void destroy_kernel(PyObject *kernel) {
    if (Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DecRef(kernel);
        PyGILState_Release(state);
    }
}

/* The API is a table of functions, here by their places in it. */
#define ORT(place, result, ...) ((result (*)(__VA_ARGS__))ort_api[place])
#define GetErrorMessage ORT(2, const char *, Status)
#define GetTensorMutableData ORT(51, Status, void *, void **)
#define KernelContext_GetInput ORT(90, Status, uintptr_t, size_t, void **)
#define KernelContext_GetOutput ORT(91, Status, uintptr_t, size_t, int64_t *, size_t, void **)
#define ReleaseStatus ORT(93, void, Status)
#define GetTensorSizeInBytes ORT(318, Status, void *, size_t *)
#define GetTensorElementTypeAndShapeDataReference \
    ORT(414, Status, void *, int *, int64_t **, size_t *)

static int failed(Status status) {
    if (status) {
        PyErr_SetString(PyExc_RuntimeError, GetErrorMessage(status));
        ReleaseStatus(status);
    }
    return status != NULL;
}

static PyObject *memory_of(void *value) {
    static char nothing; /* an empty tensor has no address, and a memoryview needs one */
    size_t size;
    void *data;
    if (failed(GetTensorSizeInBytes(value, &size)) || failed(GetTensorMutableData(value, &data))) {
        return NULL;
    }
    return PyMemoryView_FromMemory(size ? data : &nothing, (Py_ssize_t)size, PyBUF_WRITE);
}

/* _shim.pyi describes these two. */
static PyObject *input(PyObject *module, PyObject *arguments) {
    unsigned long long context;
    Py_ssize_t index;
    void *value;
    int dtype;
    int64_t *dims;
    size_t rank;
    if (!PyArg_ParseTuple(arguments, "Kn", &context, &index) ||
        failed(KernelContext_GetInput(context, index, &value)) ||
        failed(GetTensorElementTypeAndShapeDataReference(value, &dtype, &dims, &rank))) {
        return NULL;
    }
    PyObject *shape = PyTuple_New(rank);
    for (size_t axis = 0; shape && axis < rank; axis++) {
        PyObject *dim = PyLong_FromLongLong(dims[axis]);
        if (!dim || PyTuple_SetItem(shape, axis, dim)) {
            Py_CLEAR(shape);
        }
    }
    return shape ? Py_BuildValue("NiN", shape, dtype, memory_of(value)) : NULL;
}

static PyObject *output(PyObject *module, PyObject *arguments) {
    unsigned long long context;
    Py_ssize_t index, rank;
    PyObject *shape;
    int64_t dims[64]; /* as many as numpy takes */
    void *value;
    if (!PyArg_ParseTuple(arguments, "KnO!", &context, &index, &PyTuple_Type, &shape)) {
        return NULL;
    }
    for (rank = 0; rank < PyTuple_Size(shape) && rank < 64; rank++) {
        dims[rank] = PyLong_AsLongLong(PyTuple_GetItem(shape, rank));
    }
    if (PyErr_Occurred() || failed(KernelContext_GetOutput(context, index, dims, rank, &value))) {
        return NULL;
    }
    return value ? memory_of(value) : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"input", input, METH_VARARGS},
    {"output", output, METH_VARARGS},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_shim", .m_methods = functions};

PyMODINIT_FUNC PyInit__shim(void) { return PyModuleDef_Init(&definition); }
