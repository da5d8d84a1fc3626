"""The part of onnxruntime's C API that we use, declared for cffi so that no header is needed."""

import re
from typing import Any

import cffi

Pointer = Any

API_VERSION = 24
CUSTOM_OP_VERSION = 17
RUNTIME_EXCEPTION = 6
REQUIRED, OPTIONAL, VARIADIC = range(3)
ANY_TYPE = 0

# OrtApi is a table of functions that only ever grows. These are their places in it.
_FUNCTIONS = {
    0: "Status CreateStatus(int, char *)",
    2: "char *GetErrorMessage(Status)",
    26: "Status CreateCustomOpDomain(char *, void **)",
    27: "Status CustomOpDomain_Add(void *, OrtCustomOp *)",
    28: "Status AddCustomOpDomain(void *, void *)",
    51: "Status GetTensorMutableData(void *, void **)",
    85: "Status KernelInfoGetAttribute_float(void *, char *, float *)",
    86: "Status KernelInfoGetAttribute_int64(void *, char *, int64_t *)",
    87: "Status KernelInfoGetAttribute_string(void *, char *, char *, size_t *)",
    90: "Status KernelContext_GetInput(void *, size_t, void **)",
    91: "Status KernelContext_GetOutput(void *, size_t, int64_t *, size_t, void **)",
    93: "void ReleaseStatus(Status)",
    163: "Status KernelInfoGetAttributeArray_int64(void *, char *, int64_t *, size_t *)",
    230: "Status KernelInfo_GetInputCount(void *, size_t *)",
    231: "Status KernelInfo_GetOutputCount(void *, size_t *)",
    244: "Status KernelInfo_GetNodeName(void *, char *, size_t *)",
    249: "Status KernelInfoGetConstantInput_tensor(void *, size_t, int *, void **)",
    274: "Status KernelContext_ParallelFor(void *, void *, size_t, size_t, void *)",
    414: "Status GetTensorElementTypeAndShapeDataReference(void *, int *, int64_t **, size_t *)",
}


def _field(place: int) -> str:
    if place not in _FUNCTIONS:
        return f"void *unused{place};"
    return re.sub(r"(\w+)\(", r"(*\1)(", _FUNCTIONS[place]) + ";"


ffi = cffi.FFI()
ffi.cdef("""
    typedef void *Status;  // null for success

    typedef struct {
        uint32_t version;
        void *CreateKernel;
        char *(*GetName)(void *op);
        char *(*GetExecutionProviderType)(void *op);
        int (*GetInputType)(void *op, size_t index);
        size_t (*GetInputTypeCount)(void *op);
        int (*GetOutputType)(void *op, size_t index);
        size_t (*GetOutputTypeCount)(void *op);
        void *KernelCompute;
        void (*KernelDestroy)(void *kernel);
        int (*GetInputCharacteristic)(void *op, size_t index);
        int (*GetOutputCharacteristic)(void *op, size_t index);
        int (*GetInputMemoryType)(void *op, size_t index);
        int (*GetVariadicInputMinArity)(void *op);
        int (*GetVariadicInputHomogeneity)(void *op);
        void *GetVariadicOutputMinArity;
        void *GetVariadicOutputHomogeneity;
        Status (*CreateKernelV2)(void *op, void *api, void *info, void **kernel);
        Status (*KernelComputeV2)(void *kernel, void *context);
        void *InferOutputShapeFn;
        int (*GetStartVersion)(void *op);
        void *GetEndVersion;
    } OrtCustomOp;
""")
ffi.cdef(f"typedef struct {{ {' '.join(map(_field, range(max(_FUNCTIONS) + 1)))} }} OrtApi;")
ffi.cdef("""
    typedef struct { OrtApi *(*GetApi)(uint32_t version); } OrtApiBase;

    // shim.c
    extern void *session_options;
    extern OrtApiBase *api_base;
    void destroy_kernel(void *kernel);
""")
