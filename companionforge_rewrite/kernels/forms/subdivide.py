"""SparseSubdivide."""

from typing import Any

from companionforge_rewrite.kernels.backend import Tensor
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.forms.families import child_offsets


def coordinate(call: Call[Any], features: Tensor, coords: Tensor) -> None:
    _subdivide(call, None)


def masked(call: Call[Any], features: Tensor, coords: Tensor, keep: Tensor) -> None:
    call.count(2, _subdivide(call, keep))


def _subdivide(call: Call[Any], keep: Tensor | None) -> int:
    return call.backend.subdivide(call, keep, *map(call.constant, child_offsets(call)))
