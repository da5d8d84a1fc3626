"""The part of onnxruntime's C API that we use, declared for cffi so that no header is needed."""

import re
from typing import Any

import cffi

Pointer = Any

CUSTOM_OP_VERSION = 17
RUNTIME_EXCEPTION = 6
REQUIRED, OPTIONAL, VARIADIC = range(3)
ANY_TYPE = 0
STRING_ATTRIBUTE = 5

# OrtApi is a table of functions that only ever grows. These are their places in it.
_FUNCTIONS = {
    0: "Status CreateStatus(int, char *)",
    2: "char *GetErrorMessage(Status)",
    26: "Status CreateCustomOpDomain(char *, void **)",
    27: "Status CustomOpDomain_Add(void *, OrtCustomOp *)",
    28: "Status AddCustomOpDomain(void *, void *)",
    57: "Status CreateTensorTypeAndShapeInfo(void **)",
    58: "Status SetTensorElementType(void *, int)",
    59: "Status SetDimensions(void *, int64_t *, size_t)",
    85: "Status KernelInfoGetAttribute_float(void *, char *, float *)",
    86: "Status KernelInfoGetAttribute_int64(void *, char *, int64_t *)",
    87: "Status KernelInfoGetAttribute_string(void *, char *, char *, size_t *)",
    93: "void ReleaseStatus(Status)",
    99: "void ReleaseTensorTypeAndShapeInfo(void *)",
    163: "Status KernelInfoGetAttributeArray_int64(void *, char *, int64_t *, size_t *)",
    230: "Status KernelInfo_GetInputCount(void *, size_t *)",
    231: "Status KernelInfo_GetOutputCount(void *, size_t *)",
    244: "Status KernelInfo_GetNodeName(void *, char *, size_t *)",
    249: "Status KernelInfoGetConstantInput_tensor(void *, size_t, int *, void **)",
    269: "Status ShapeInferContext_GetAttribute(void *, char *, void **)",
    270: "Status ShapeInferContext_SetOutputTypeShape(void *, size_t, void *)",
    271: "Status SetSymbolicDimensions(void *, char **, size_t)",
    272: "Status ReadOpAttr(void *, int, char *, size_t, size_t *)",
    274: "Status KernelContext_ParallelFor(Context, void *, size_t, size_t, void *)",
}


def _field(place: int) -> str:
    if place not in _FUNCTIONS:
        return f"void *unused{place};"
    return re.sub(r"(\w+)\(", r"(*\1)(", _FUNCTIONS[place]) + ";"


ffi = cffi.FFI()
ffi.cdef("""
    typedef void *Status;  // null for success
    typedef uintptr_t Context;  // an integer, as the shim and the kernels take it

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
        Status (*KernelComputeV2)(void *kernel, Context context);
        Status (*InferOutputShapeFn)(void *op, void *inference);
        int (*GetStartVersion)(void *op);
        void *GetEndVersion;
    } OrtCustomOp;
""")
ffi.cdef(f"typedef struct {{ {' '.join(map(_field, range(max(_FUNCTIONS) + 1)))} }} OrtApi;")
ffi.cdef("""
    // shim.c
    extern void *session_options;
    extern OrtApi *ort_api;
    void destroy_kernel(void *kernel);
""")
