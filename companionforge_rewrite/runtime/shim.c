/* The little of the runtime that cannot be Python: the symbol that onnxruntime looks for in a
 * custom-op library, and a kernel destructor that is safe while the interpreter shuts down. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

/* binding.py reads these as soon as the library is registered, and adds the ops itself. */
Py_EXPORTED_SYMBOL void *session_options;
Py_EXPORTED_SYMBOL const void *api_base;

Py_EXPORTED_SYMBOL void *RegisterCustomOps(void *options, const void *base) {
    session_options = options;
    api_base = base;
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

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_shim"};

PyMODINIT_FUNC PyInit__shim(void) { return PyModuleDef_Init(&module); }
