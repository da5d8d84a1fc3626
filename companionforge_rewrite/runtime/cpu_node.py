"""A node on the CPU kernels, which work in onnxruntime's own tensors and on its threads."""

from collections.abc import Sequence

from companionforge_rewrite import registry
from companionforge_rewrite.kernels import cpu
from companionforge_rewrite.kernels.call import Allocate
from companionforge_rewrite.runtime.bound_node import Array, BoundNode
from companionforge_rewrite.runtime.c_api import Pointer
from companionforge_rewrite.runtime.host import Host


class CpuNode(BoundNode):
    def __init__(self, host: Host, op: registry.Op, info: Pointer) -> None:
        super().__init__(cpu, host, op, info)
        self._parallel_for = host.parallel_for

    def run(self, inputs: Sequence[Array], allocate: Allocate, context: int) -> None:
        self.node.run(inputs, allocate, (self._parallel_for, context))
