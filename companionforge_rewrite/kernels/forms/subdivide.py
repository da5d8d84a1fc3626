"""SparseSubdivide: where a voxel's children lie."""

import functools
import math
from typing import Any

import numpy as np

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.backend import Tensor, Triple
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.forms.geometry import as_columns

_MAX_CHILDREN = 64**3


def coordinate(call: Call[Any], features: Tensor, coords: Tensor) -> None:
    _subdivide(call, None)


def masked(call: Call[Any], features: Tensor, coords: Tensor, keep: Tensor) -> None:
    call.count(2, _subdivide(call, keep))


def _subdivide(call: Call[Any], keep: Tensor | None) -> int:
    factor, batch_column = call.attributes["factor"], call.attributes["batch_column"]
    offsets = as_columns(call.attributes["children"] or _all_children(factor), batch_column)
    factors = as_columns(factor, batch_column, 1)[0]
    return call.backend.subdivide(call, keep, call.constant(factors), call.constant(offsets))


@functools.lru_cache
def _all_children(factor: Triple) -> tuple[int, ...]:
    if math.prod(factor) > _MAX_CHILDREN:
        raise InputError(f"factor={list(factor)} gives a voxel more than {_MAX_CHILDREN} children")
    return tuple(np.argwhere(np.ones(factor)).ravel().tolist())
