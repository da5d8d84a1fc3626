"""Rows that share a voxel or a key, as the rows of padded input do."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.backend import Groups, Tensor
from companionforge_rewrite.kernels.call import Call

# How far the layers before may have rounded equal rows apart, as a share of the greatest value.
_ROUNDING = {ir.DataType.FLOAT: 1e-5, ir.DataType.FLOAT16: 2**-9, ir.DataType.BFLOAT16: 2**-6}


def noun_for(keys: Tensor) -> str:
    return "key" if keys.ndim == 1 else "voxel"


def firsts_of(call: Call[Any], keys: Tensor) -> Tensor:
    """For each row, the first that has its key."""
    return call.backend.first_equal_rows(keys[:, None] if keys.ndim == 1 else keys)


def refuse_repeat(call: Call[Any], noun: str, keys: Tensor, row: int, detail: str = "") -> None:
    first = int(firsts_of(call, keys)[row])
    raise InputError(f"row {row} repeats the {noun} {keys[row].tolist()} of row {first}{detail}")


def check_equal(
    call: Call[Any], noun: str, keys: Tensor, values: Tensor, reads: Tensor | None = None
) -> None:
    """Refuse rows of `values` that share a key and differ, unless `reads` lists none of them."""
    backend = call.backend
    firsts = backend.on_host(firsts_of(call, keys))
    rows = np.flatnonzero(firsts != np.arange(len(firsts)))
    tolerance = _ROUNDING.get(backend.data_type(values.dtype), 0)
    by_key = backend.on_host(values).reshape(len(keys), -1)
    later, first = by_key[rows], by_key[firsts[rows]]
    (unequal,) = np.nonzero((later != first).any(axis=1))
    later, first = later[unequal].astype(np.float64), first[unequal].astype(np.float64)
    scale = np.abs(first).max(axis=1, initial=0, where=np.isfinite(first), keepdims=True)
    is_close = np.isclose(later, first, rtol=0, atol=tolerance * scale, equal_nan=True)
    rows = rows[unequal[~is_close.all(axis=1)]]
    if len(rows) and reads is not None:
        found = backend.on_host(reads)
        rows = rows[np.isin(firsts[rows], firsts[found[found >= 0]])]
    if len(rows):
        detail = " with other values, and the original leaves undefined which of them it reads"
        refuse_repeat(call, noun, keys, int(rows[0]), detail)


def with_inputs(call: Call[Any], *inputs: Tensor) -> Call[Any]:
    """The same call with other first inputs."""
    return replace(call, inputs=(*inputs, *call.inputs[len(inputs) :]))


def summed(call: Call[Any], keys: Tensor) -> Tensor:
    """The features in float32, with all the rows of each key added up in the first of them."""
    backend, features = call.backend, call.inputs[0]
    sums = backend.arrays.empty(features.shape, dtype=backend.arrays.float32, device=keys.device)
    groups = Groups(*backend.sort_by_label(firsts_of(call, keys), len(keys)))
    backend.reduce(call, groups, sums, "sum", 0.0)
    return sums
