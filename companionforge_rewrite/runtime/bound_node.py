"""One node of one session: its attributes, and views of onnxruntime's tensors."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from companionforge_rewrite import registry
from companionforge_rewrite.errors import ContractError
from companionforge_rewrite.kernels import Node
from companionforge_rewrite.kernels.backend import Backend
from companionforge_rewrite.kernels.call import Allocate
from companionforge_rewrite.runtime import _shim
from companionforge_rewrite.runtime.c_api import Pointer
from companionforge_rewrite.runtime.host import Host

Array = npt.NDArray[Any]

_DTYPES = {int(dtype): dtype.numpy() for dtype in ir.DataType if dtype != ir.DataType.UNDEFINED}


class BoundNode(abc.ABC):
    def __init__(self, backend: Backend, host: Host, op: registry.Op, info: Pointer) -> None:
        # onnxruntime cannot list a node's attributes, so ask for all that the op knows.
        names = {"form", *(attribute.name for form in op.forms for attribute in form.attributes)}
        given = {name: value for name in names if (value := host.attribute(info, name)) is not None}
        is_constant = host.constant_inputs(info)
        self._indices = range(len(is_constant))
        self.constants = [index for index in self._indices if is_constant[index]]
        self.node = node = Node(backend, op, given, host.node_name(info), self.constants)
        outputs = host.get("size_t", host.api.KernelInfo_GetOutputCount, info)
        if outputs != (wanted := len(node.form.outputs)):
            raise ContractError(f"{node.label}: it has {outputs} outputs, not {wanted}")

    def compute(self, context: int) -> None:
        inputs = []
        for index in self._indices:
            shape, dtype, memory = _shim.input(context, index)
            inputs.append(np.frombuffer(memory, _DTYPES[dtype]).reshape(shape))
        # A caller may bind one buffer as input and output. It is then written last, from a copy.
        deferred: dict[int, tuple[Array, Array]] = {}

        def allocate(index: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
            output: Array = np.ndarray(shape, dtype, _shim.output(context, index, shape))
            for array in inputs:
                if np.may_share_memory(output, array):
                    return deferred.setdefault(index, (output, np.empty_like(output)))[1]
            return output

        self.run(inputs, allocate, context)
        for output, result in deferred.values():
            output[()] = result

    @abc.abstractmethod
    def run(self, inputs: Sequence[Array], allocate: Allocate, context: int) -> None:
        """`context` is onnxruntime's, for this run."""
