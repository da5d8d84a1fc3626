"""What a custom op can ask of onnxruntime, in Python's terms."""

import contextlib
import itertools
from collections.abc import Callable
from types import TracebackType
from typing import Any

from companionforge_rewrite.runtime import failures
from companionforge_rewrite.runtime.c_api import RUNTIME_EXCEPTION, STRING_ATTRIBUTE, Pointer, ffi

_size_numbers = itertools.count()


class Host:
    """onnxruntime's API. An `info` is its description of a node."""

    def __init__(self, api: Pointer) -> None:
        self.api = api
        self.parallel_for = int(ffi.cast("uintptr_t", api.KernelContext_ParallelFor))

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

    def constant_inputs(self, info: Pointer) -> list[bool]:
        """For each input, whether no run can change it."""
        read, answer = self.api.KernelInfoGetConstantInput_tensor, ffi.new("int *")
        answers = []
        for index in range(self.get("size_t", self.api.KernelInfo_GetInputCount, info)):
            self.get("void *", read, info, index, answer)
            answers.append(bool(answer[0]))
        return answers

    def inferred_form(self, inference: Pointer) -> str:
        """The `form` of the node whose outputs are being inferred."""
        attribute = self.get("void *", self.api.ShapeInferContext_GetAttribute, inference, b"form")
        text = ffi.new("char[64]")
        self.get("size_t", self.api.ReadOpAttr, attribute, STRING_ATTRIBUTE, text, len(text) - 1)
        return str(ffi.string(text), errors="replace")

    def infer_output(self, inference: Pointer, index: int, dtype: int, rank: int) -> None:
        # onnxruntime takes sizes with equal names to be equal, and reuses buffers accordingly.
        names = [ffi.new("char[]", b"fused_%d" % next(_size_numbers)) for _ in range(rank)]
        api = self.api
        kind = self.get("void *", api.CreateTensorTypeAndShapeInfo)
        try:
            self.check(api.SetTensorElementType(kind, dtype))
            self.check(api.SetDimensions(kind, [-1] * rank, rank))
            self.check(api.SetSymbolicDimensions(kind, names, rank))
            self.check(api.ShapeInferContext_SetOutputTypeShape(inference, index, kind))
        finally:
            api.ReleaseTensorTypeAndShapeInfo(kind)

    def _list(self, ctype: str, function: Callable[..., Pointer], *arguments: Any) -> Pointer:
        """Call a function once for the length of its result, and again for the items."""
        length = ffi.new("size_t *")
        self.check(function(*arguments, ffi.NULL, length))
        items = ffi.new(f"{ctype}[]", length[0])
        self.check(function(*arguments, items, length))
        return items

    def _string(self, function: Callable[..., Pointer], *arguments: Any) -> str:
        return str(ffi.string(self._list("char", function, *arguments)), errors="replace")
