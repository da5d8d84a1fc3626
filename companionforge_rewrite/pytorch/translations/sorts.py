"""Sorting, and finding the distinct values."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from companionforge_rewrite.pytorch.translations.operands import (
    DOUBLE,
    INT32,
    INT64,
    axes_of,
    cast,
    dtype_of,
    flat,
    is_float,
    length_of,
    number,
    op,
    reshaped,
    shape_of,
    typed,
    widened,
)
from companionforge_rewrite.pytorch.translations.reductions import extreme_and_place


def _top_k(x: Any, axis: int, descending: bool) -> Any:
    """ONNX puts the lower index first among equals, so this is a stable sort."""
    return op.TopK(x, op.Gather(op.Shape(x), [axis]), axis=axis, largest=descending, sorted=True)


def sort(self: ir.Value, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    if not shape_of(self):
        return op.Identity(self), op.Constant(value_int=0)
    (keys,) = widened(self)
    if not dtype_of(self).is_floating_point():
        values, order = _top_k(self if self.dtype == INT32 else keys, dim, descending)
        return (values if self.dtype in (INT32, INT64) else op.Cast(values, to=self.dtype)), order
    # TopK has no place for NaN, which PyTorch puts above all else: sort again by that.
    is_nan = op.IsNaN(keys)
    _, order = _top_k(op.Where(is_nan, op.CastLike(0.0, keys), keys), dim, descending)
    _, again = _top_k(
        op.GatherElements(op.Cast(is_nan, to=INT32), order, axis=dim), dim, descending
    )
    order = op.GatherElements(order, again, axis=dim)
    return op.GatherElements(self, order, axis=dim), order


def _with_nan_on_top(x: ir.Value) -> Any:
    """Doubles in the same order, with room above infinity for NaN."""
    wide = op.Min(cast(x, DOUBLE), number(np.finfo(np.float64).max, DOUBLE))
    return op.Where(op.IsNaN(x), number(np.inf, DOUBLE), wide)


def largest_of(
    self: ir.Value, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    """`topk`. onnxruntime's loses its order at a NaN, which PyTorch puts above all else."""
    if not shape_of(self):
        return sort(self)
    keys = _with_nan_on_top(self) if is_float(self) else cast(self, INT64)
    _, places = op.TopK(keys, [k], axis=dim, largest=largest, sorted=True)
    return op.GatherElements(self, places, axis=dim), places


def kth_value(self: ir.Value, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    place = op.Reshape(op.Sub(k, 1), [1]) if keepdim else op.Sub(k, 1)
    return tuple(op.Gather(x, place, axis=dim) for x in sort(self, dim))


def median(self: ir.Value, dim: int, keepdim: bool = False) -> Any:
    """The lower of two middles, or the first NaN."""
    value, place = kth_value(self, op.Div(op.Add(length_of(self, dim), 1), 2), dim, keepdim)
    if not is_float(self):
        return value, place
    top, first = extreme_and_place("Max", self, dim, keepdim)
    return op.Where(op.IsNaN(top), top, value), op.Where(op.IsNaN(top), first, place)


def median_of_all(self: ir.Value) -> Any:
    """That of no floats is NaN."""
    line = flat(self)
    if is_float(self):
        count = op.Max(op.Sub(1, op.Shape(line)), 0)
        padded = op.Concat(line, op.Expand(number(np.nan, self.dtype), count), axis=0)
        line = typed(padded, self.dtype, [None])
    return median(line, 0)[0]


def unique(self: ir.Value, *_: bool, **__: bool) -> Any:
    """The values, the inverse and the counts. As in PyTorch, each NaN is a value of its own."""
    if not is_float(self):
        values, _first, inverse, counts = op.Unique(cast(self, INT64), sorted=True)
        return cast(typed(values, INT64), dtype_of(self)), reshaped(inverse, op.Shape(self)), counts
    line = flat(self)
    is_nan = op.IsNaN(line)
    rank = op.CumSum(op.Cast(is_nan, to=INT64), 0)
    _values, _first, finite, _counts = op.Unique(
        op.Where(is_nan, number(np.inf, DOUBLE), cast(line, DOUBLE))
    )
    keys = op.Where(is_nan, op.Add(op.Size(line), rank), finite)
    _values, first, inverse, counts = op.Unique(keys, sorted=True)
    return op.Gather(line, first), reshaped(inverse, op.Shape(self)), counts


def unique_along(self: ir.Value, dim: int, *_: bool, **__: bool) -> Any:
    (wide,) = widened(self)
    values, _first, inverse, counts = op.Unique(wide, axis=dim, sorted=True)
    return cast(typed(values, wide.dtype), dtype_of(self)), inverse, counts


def unique_consecutive(
    self: ir.Value,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    x, axis = (op.Reshape(self, [-1]), 0) if dim is None else (self, dim % len(shape_of(self)))
    others = [] if dim is None else [other for other in axes_of(self, None) if other != axis]
    length = length_of(x, axis)
    line = op.Range(0, length, 1)
    differs = op.Cast(op.Not(op.Equal(x, op.Gather(x, op.Sub(line, 1), axis=axis))), to=INT64)
    differs = op.ReduceSum(differs, others, keepdims=False) if others else differs
    is_first = op.Or(op.Equal(line, 0), op.Greater(differs, 0))
    starts = op.Compress(line, is_first, axis=0)
    ends = op.Slice(op.Concat(starts, op.Reshape(length, [1]), axis=0), [1], [2**62])
    inverse = op.Sub(op.CumSum(op.Cast(is_first, to=INT64), 0), 1)
    inverse = reshaped(inverse, op.Shape(self)) if dim is None else inverse
    return op.Gather(x, starts, axis=axis), inverse, op.Sub(ends, starts)
