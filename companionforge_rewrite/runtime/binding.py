"""The registry's ops as onnxruntime custom ops."""

import contextlib
import ctypes
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import onnxruntime

from companionforge_rewrite import registry
from companionforge_rewrite.errors import ContractError, RuntimeUnavailableError
from companionforge_rewrite.runtime import _shim, c_api, failures
from companionforge_rewrite.runtime.bound_node import BoundNode
from companionforge_rewrite.runtime.c_api import Pointer, ffi
from companionforge_rewrite.runtime.host import Host

Bind = Callable[[Host, registry.Op, Pointer], BoundNode]

_symbols = ffi.dlopen(_shim.__file__)
_lock = threading.Lock()
# By identity, as the copy that a session hands out keeps the options' entries but not their ops.
_registered = weakref.WeakKeyDictionary[onnxruntime.SessionOptions, Bind]()


def register(options: onnxruntime.SessionOptions, bind: Bind) -> None:
    with _lock:
        if options in _registered:
            if _registered[options] is not bind:
                raise ValueError("these session options have another back end: make new ones")
            return  # onnxruntime refuses a domain that is added twice
        options.register_custom_ops_library(_shim.__file__)
        host, domain = _domain(registry.OPS, bind)
        host.check(host.api.AddCustomOpDomain(_symbols.session_options, domain))
        _registered[options] = bind


def _retain(instance: object) -> None:
    """Make a reference that Python does not own, and that outlasts its modules at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(instance))


@functools.cache
def _domain(ops: Sequence[registry.Op], bind: Bind) -> tuple[Host, Pointer]:
    api = _symbols.ort_api
    if not api:
        raise RuntimeUnavailableError(
            f"onnxruntime {onnxruntime.__version__} is too old: upgrade it"
        )
    host = Host(api)
    domain = host.get("void *", api.CreateCustomOpDomain, registry.DOMAIN.encode())
    for op in ops:
        for dtype in op.forms[0].inputs[0].dtypes:
            custom_op = _CustomOp(host, op, dtype, bind)
            _retain(custom_op)  # a session reads it until the session is destroyed
            host.check(api.CustomOpDomain_Add(domain, custom_op.struct))
    return host, domain


class _CustomOp:
    """An op for one dtype of its first input. Its other inputs are left for the registry to check.

    Where one form has more outputs than another, the extra ones are optional.
    """

    def __init__(self, host: Host, op: registry.Op, dtype: ir.DataType, bind: Bind) -> None:
        self._host, self._op, self._bind = host, op, bind
        required = min(sum(not o.when for o in form.outputs) for form in op.forms)
        outputs = [
            {dtype if o.dtypes == registry.FLOATS else o.dtypes[0] for o in place if o}
            for place in itertools.zip_longest(*(form.outputs for form in op.forms))
        ]
        self._types = [min(dtypes) if len(dtypes) == 1 else c_api.ANY_TYPE for dtypes in outputs]
        output_kinds = [c_api.REQUIRED] * required + [c_api.OPTIONAL] * (len(outputs) - required)

        self.struct = ffi.new("OrtCustomOp *", {"version": c_api.CUSTOM_OP_VERSION})
        self._callbacks: list[Pointer] = []
        self._answer("GetName", ffi.new("char[]", op.name.encode()))
        self._answer("GetStartVersion", op.since_version)
        self._answer("GetExecutionProviderType", ffi.NULL)  # the CPU
        self._answer("GetInputMemoryType", 0)  # its default
        self._answer("GetInputTypeCount", 2)
        self._answer_by_index("GetInputType", [dtype, c_api.ANY_TYPE])
        self._answer_by_index("GetInputCharacteristic", [c_api.REQUIRED, c_api.VARIADIC])
        self._answer("GetVariadicInputMinArity", 0)
        self._answer("GetVariadicInputHomogeneity", False)
        self._answer("GetOutputTypeCount", len(outputs))
        self._answer_by_index("GetOutputType", self._types)
        self._answer_by_index("GetOutputCharacteristic", output_kinds)
        if c_api.ANY_TYPE in self._types:
            self._set("InferOutputShapeFn", self._infer)
        self._set("CreateKernelV2", self._with_status(self._create), host.fail)
        self._set("KernelComputeV2", self._with_status(_compute), host.fail)
        self.struct.KernelDestroy = _symbols.destroy_kernel

    def _set(
        self,
        field: str,
        function: Callable[..., Any],
        onerror: Callable[..., Any] = failures.postpone,
        fallback: Any = None,
    ) -> None:
        callback = ffi.callback(
            ffi.typeof(getattr(self.struct, field)), function, fallback, onerror
        )
        self._callbacks.append(callback)
        setattr(self.struct, field, callback)

    def _with_status(self, function: Callable[..., None]) -> Callable[..., Pointer]:
        """`onerror` is not enough: if Ctrl-C interrupts that, cffi reports a success."""

        def call(*arguments: Any) -> Pointer:
            try:
                function(*arguments)
            except Exception as error:
                return self._host.fail(type(error), error, error.__traceback__)
            return ffi.NULL

        return call

    def _answer(self, field: str, value: Any) -> None:
        self._set(field, lambda *_: value, fallback=value)  # even if Ctrl-C interrupts it

    def _answer_by_index(self, field: str, values: Sequence[int]) -> None:
        self._set(field, lambda _, index: values[index])

    def _infer(self, op: Pointer, inference: Pointer) -> Pointer:
        """Type the outputs whose dtype depends on the form."""
        # Making the kernel reports a bad form, and a node need not have all its form's outputs.
        with contextlib.suppress(ContractError, RuntimeError):
            for index, output in enumerate(
                self._op.form(self._host.inferred_form(inference)).outputs
            ):
                if self._types[index] == c_api.ANY_TYPE:
                    self._host.infer_output(inference, index, output.dtypes[0], len(output.axes))
        return ffi.NULL

    def _create(self, op: Pointer, api: Pointer, info: Pointer, kernel: Pointer) -> None:
        # A handle's address is that of the handle object, which `destroy_kernel` releases.
        kernel[0] = handle = ffi.new_handle(self._bind(self._host, self._op, info))
        _retain(handle)


def _compute(kernel: Pointer, context: int) -> None:
    ffi.from_handle(kernel).compute(context)
