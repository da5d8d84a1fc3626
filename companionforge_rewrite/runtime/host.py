"""What a custom op can ask of onnxruntime, in Python's terms."""

import contextlib
import math
import threading
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

import numpy as np
import onnx_ir as ir

from companionforge_rewrite.kernels.jit import Array
from companionforge_rewrite.kernels.parallel import Threads
from companionforge_rewrite.runtime import failures
from companionforge_rewrite.runtime.c_api import RUNTIME_EXCEPTION, Pointer, ffi

_DTYPES = {int(dtype): dtype.numpy() for dtype in ir.DataType if dtype != ir.DataType.UNDEFINED}


class _OutParameters(threading.local):
    """Where the calls that every run makes put their results, to spare it the allocations."""

    def __init__(self) -> None:
        self.pointer, self.dtype = ffi.new("void **"), ffi.new("int *")
        self.dims, self.rank = ffi.new("int64_t **"), ffi.new("size_t *")


class Host:
    """An `info` describes a node, and a `context` one run of it. Arrays view the host's memory."""

    def __init__(self, api: Pointer) -> None:
        self.api = api
        self._out = _OutParameters()
        self._parallel_for = int(ffi.cast("uintptr_t", api.KernelContext_ParallelFor))

    def check(self, status: Pointer) -> None:
        if status:
            message = ffi.string(self.api.GetErrorMessage(status)).decode(errors="replace")
            self.api.ReleaseStatus(status)
            raise RuntimeError(message)

    def fail(self, _: type, error: BaseException, traceback: TracebackType | None) -> Pointer:
        """Turn a callback's exception into its status. This is cffi's `onerror`."""
        message = failures.record(error.with_traceback(traceback))
        return self.api.CreateStatus(RUNTIME_EXCEPTION, message.encode(errors="replace"))

    def get(self, ctype: str, function: Callable[..., Pointer], *arguments: Any) -> Any:
        """Call a function whose last parameter receives its result."""
        result = ffi.new(f"{ctype} *")
        self.check(function(*arguments, result))
        return result[0]

    def node_name(self, info: Pointer) -> str:
        return self._string(self.api.KernelInfo_GetNodeName, info)

    def attribute(self, info: Pointer, name: str) -> Any:
        """An attribute's value, of whichever type it has, or None."""
        api, arguments = self.api, (info, name.encode())
        readers: list[Callable[[], Any]] = [
            lambda: self.get("int64_t", api.KernelInfoGetAttribute_int64, *arguments),
            lambda: self.get("float", api.KernelInfoGetAttribute_float, *arguments),
            lambda: self._string(api.KernelInfoGetAttribute_string, *arguments),
            lambda: list(self._list("int64_t", api.KernelInfoGetAttributeArray_int64, *arguments)),
        ]
        for read in readers:
            with contextlib.suppress(RuntimeError):
                return read()
        return None

    def constant_inputs(self, info: Pointer) -> list[Array | None]:
        """Each input's value if no run can change it, or else None."""
        read, constant = self.api.KernelInfoGetConstantInput_tensor, ffi.new("int *")
        inputs = []
        for index in range(self.get("size_t", self.api.KernelInfo_GetInputCount, info)):
            value = self.get("void *", read, info, index, constant)
            inputs.append(self._view(value) if constant[0] else None)
        return inputs

    def input(self, context: Pointer, index: int) -> Array:
        pointer = self._out.pointer
        self.check(self.api.KernelContext_GetInput(context, index, pointer))
        return self._view(pointer[0])

    def output(
        self, context: Pointer, index: int, shape: Sequence[int], dtype: np.dtype[Any]
    ) -> Array:
        pointer = self._out.pointer
        self.check(self.api.KernelContext_GetOutput(context, index, shape, len(shape), pointer))
        if not pointer[0]:  # the node leaves this output unnamed
            return np.empty(shape, dtype)
        return self._array(pointer[0], shape, dtype)

    def threads(self, context: Pointer) -> Threads:
        return self._parallel_for, int(ffi.cast("uintptr_t", context))

    def _view(self, value: Pointer) -> Array:
        out = self._out
        dtype, dims, rank = out.dtype, out.dims, out.rank
        self.check(self.api.GetTensorElementTypeAndShapeDataReference(value, dtype, dims, rank))
        shape = ffi.unpack(dims[0], rank[0]) if rank[0] else ()
        return self._array(value, shape, _DTYPES[dtype[0]])

    def _array(self, value: Pointer, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        pointer = self._out.pointer
        self.check(self.api.GetTensorMutableData(value, pointer))
        memory = ffi.buffer(pointer[0], math.prod(shape) * dtype.itemsize)
        return np.frombuffer(memory, dtype).reshape(shape)

    def _list(self, ctype: str, function: Callable[..., Pointer], *arguments: Any) -> Pointer:
        """Call a function once for the length of its result, and again for the items."""
        length = ffi.new("size_t *")
        self.check(function(*arguments, ffi.NULL, length))
        items = ffi.new(f"{ctype}[]", length[0])
        self.check(function(*arguments, items, length))
        return items

    def _string(self, function: Callable[..., Pointer], *arguments: Any) -> str:
        return str(ffi.string(self._list("char", function, *arguments)), errors="replace")
