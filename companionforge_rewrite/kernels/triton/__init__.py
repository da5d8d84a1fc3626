"""The Triton back end, on torch tensors. Tensors on the CPU run in Triton's interpreter."""

import sys
from typing import Any

import torch as arrays
from onnx_ir.tensor_adapters import from_torch_dtype as data_type
from onnx_ir.tensor_adapters import to_torch_dtype as native_dtype

from companionforge_rewrite import registry
from companionforge_rewrite.errors import ContractError
from companionforge_rewrite.kernels.node import Node
from companionforge_rewrite.kernels.triton.attention import attend, find_suspects
from companionforge_rewrite.kernels.triton.conv import (
    convolve_children,
    convolve_pairs,
    convolve_parents,
    convolve_search,
    convolve_table,
)
from companionforge_rewrite.kernels.triton.dual_marching import (
    corner_signs,
    patch_quads,
    patch_vertices,
    touched_cells,
)
from companionforge_rewrite.kernels.triton.indices import (
    coarsen,
    first_outside,
    first_stray_query,
    number_cells,
    parents_of,
    wrap_indices,
)
from companionforge_rewrite.kernels.triton.lookup import find, first_equal_rows
from companionforge_rewrite.kernels.triton.meshes import make_quads, weld
from companionforge_rewrite.kernels.triton.resample import gather, reduce, subdivide
from companionforge_rewrite.kernels.triton.sites import reached_sites
from companionforge_rewrite.kernels.triton.sorting import (
    number_members,
    sort_by_label,
    sorted_groups,
)
from companionforge_rewrite.kernels.triton.tensors import Device, constant, on_host


def run(
    op_type: str, form: str, *inputs: arrays.Tensor, tf32: bool = False, **attributes: Any
) -> list[arrays.Tensor]:
    """Run an op on tensors of one device. `tf32` lets float32 products round to 10 bits first."""
    op = registry.lookup(registry.DOMAIN, op_type)
    node = Node(sys.modules[__name__], op, {"form": form, **attributes})
    devices = {str(x.device) if arrays.is_tensor(x) else type(x).__name__ for x in inputs}
    if len(devices) != 1 or not arrays.is_tensor(inputs[0]):
        raise ContractError(f"{node.label}: it takes tensors on one device, not {sorted(devices)}")
    return Device(inputs[0].device, tf32).run(node, [x.detach().contiguous() for x in inputs])
