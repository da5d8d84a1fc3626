"""Reading and writing through tensors of indices, and masks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from companionforge_rewrite.pytorch.translations.operands import (
    BOOL,
    INT64,
    cast,
    flat,
    op,
    reshaped,
    shape_of,
    transposed,
    typed,
    widened,
)

Indices = Sequence[ir.Value | None]


class _Places:
    """What `x[indices]` picks, as GatherND and ScatterND take it once `x` is in `order`."""

    def __init__(self, x: ir.Value, indices: Indices) -> None:
        axes: list[int] = []
        given, axis = [index for index in indices if index is not None], 0
        for index in indices:
            width = len(shape_of(index)) if index is not None and index.dtype == BOOL else 1
            axes += [] if index is None else range(axis, axis + width)
            axis += width
        others = [axis for axis in range(len(shape_of(x))) if axis not in axes]
        self.order, self.depth = [*axes, *others], len(axes)
        self.rank = max(1 if index.dtype == BOOL else len(shape_of(index)) for index in given)
        self.cells = typed(_cells(given), INT64, [*[None] * self.rank, self.depth])
        # PyTorch puts the axes of the indices first, unless those that they pick from are adjacent.
        before = axes[0] if axes[-1] - axes[0] < self.depth else 0
        picked, kept = range(self.rank), range(self.rank, self.rank + len(others))
        self.result_order = [*kept[:before], *picked, *kept[before:]]


def _cells(indices: Sequence[ir.Value]) -> Any:
    """The indices, broadcast together and stacked along a new last axis."""
    first, *others = indices
    if first.dtype == BOOL and not others:
        return op.Transpose(op.NonZero(first), perm=[1, 0])
    digits = []
    for x in indices:
        if x.dtype == BOOL:
            places = op.NonZero(x)
            digits += [op.Gather(places, axis) for axis in range(len(shape_of(x)))]
        else:
            digits.append(cast(x, INT64))
    if any(BOOL in (first.dtype, x.dtype) or x.shape != first.shape for x in others):
        shape = op.Shape(functools.reduce(lambda a, b: op.Expand(a, op.Shape(b)), digits))
        digits = [op.Expand(digit, shape) for digit in digits]
    return op.Concat(*(op.Unsqueeze(digit, [-1]) for digit in digits), axis=-1)


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def index(self: ir.Value, indices: Indices) -> Any:
    """The exporter's own takes integers next to a mask for another mask."""
    places = _Places(self, indices)
    picked = op.GatherND(transposed(self, places.order), places.cells)
    return transposed(picked, places.result_order)


def index_put(self: ir.Value, indices: Indices, values: ir.Value, accumulate: bool = False) -> Any:
    """A ScatterND, which `ordered_scatter` replaces if its indices may repeat."""
    if accumulate and self.dtype == ir.DataType.FLOAT16:  # which onnxruntime does not reduce
        wide, updates = widened(self, values)
        return op.Cast(index_put(wide, indices, updates, accumulate), to=self.dtype)
    places = _Places(self, indices)
    base, updates = transposed(self, places.order), op.CastLike(values, self)
    if (spare := len(shape_of(values)) - len(places.result_order)) > 0:
        updates = op.Squeeze(updates, [*range(spare)])
    elif spare and places.result_order != sorted(places.result_order):
        updates = op.Unsqueeze(updates, [*range(-spare)])
    shape = op.Concat(op.Shape(places.cells, end=-1), op.Shape(base, start=places.depth), axis=0)
    updates = op.Expand(transposed(updates, _inverse(places.result_order)), shape)
    result = op.ScatterND(base, places.cells, updates, reduction="add" if accumulate else "none")
    return transposed(result, _inverse(places.order))


def put(self: ir.Value, index: ir.Value, source: ir.Value, accumulate: bool = False) -> Any:
    return reshaped(index_put(flat(self), [flat(index)], flat(source), accumulate), op.Shape(self))


def non_zero(self: ir.Value) -> Any:
    return _cells([cast(self, BOOL)])


def masked_select(self: ir.Value, mask: ir.Value) -> Any:
    x, kept = op.Expand(self, op.Shape(mask)), op.Expand(mask, op.Shape(self))
    return op.Compress(x, op.Reshape(kept, [-1]))
