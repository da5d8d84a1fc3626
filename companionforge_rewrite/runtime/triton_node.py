"""A node on the Triton kernels. The rest of its model runs on the CPU, so tensors are copied."""

from collections.abc import Sequence

from torch import Tensor

from companionforge_rewrite import registry
from companionforge_rewrite.kernels import triton
from companionforge_rewrite.kernels.call import Allocate
from companionforge_rewrite.runtime.bound_node import Array, BoundNode
from companionforge_rewrite.runtime.c_api import Pointer
from companionforge_rewrite.runtime.host import Host


class TritonNode(BoundNode):
    def __init__(self, host: Host, op: registry.Op, info: Pointer) -> None:
        super().__init__(triton, host, op, info)
        self._device = triton.Device.best()
        self._uploaded: dict[int, Tensor] = {}

    def run(self, inputs: Sequence[Array], allocate: Allocate, context: int) -> None:
        tensors = [
            self._uploaded[index] if index in self._uploaded else self._device.copy_of(array)
            for index, array in enumerate(inputs)
        ]
        self._uploaded = {index: tensors[index] for index in self.constants}
        for index, output in enumerate(map(triton.on_host, self._device.run(self.node, tensors))):
            allocate(index, output.shape, output.dtype)[()] = output
