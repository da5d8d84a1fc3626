"""Scatters that reduce."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.function_libs.torch_lib.ops import core

from companionforge_rewrite.pytorch.translations.layout import marks_passed
from companionforge_rewrite.pytorch.translations.operands import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT64,
    along,
    cast,
    dtype_of,
    flat,
    number,
    op,
    shape_of,
    typed,
    widened,
)


def _is_zeros(x: ir.Value) -> bool:
    node = x.producer()
    if node is None:
        return False
    if node.op_type in ("Cast", "CastLike", "Expand", "Identity"):
        return node.inputs[0] is not None and _is_zeros(node.inputs[0])
    if node.op_type not in ("Constant", "ConstantOfShape"):
        return False
    fills = (attribute.value for attribute in node.attributes.values())
    return not any(np.any(ir.tensor(fill).numpy()) for fill in fills)


def _fitted(src: ir.Value, index: ir.Value) -> Any:
    """PyTorch ignores the rest of a `src` that is larger than the index."""
    if index.shape == src.shape or not shape_of(index):
        return src
    starts = [0] * len(shape_of(index))
    return typed(op.Slice(src, starts, op.Shape(index)), src.dtype, index.shape)


def _extreme(
    base: ir.Value, dim: int, index: ir.Value, src: ir.Value, reduction: str, keeps_base: bool
) -> Any:
    """onnxruntime keeps a NaN only if it comes last. `canonical.scatter_nan` reads this back."""
    dtype = dtype_of(base)
    if not keeps_base:
        start, reset = (-math.inf, "min") if reduction == "max" else (math.inf, "max")
        starts = op.ConstantOfShape(op.Shape(src), value=ir.tensor([start], dtype))
        base = op.ScatterElements(base, index, starts, axis=dim, reduction=reset)
    before, new = (op.Cast(op.IsNaN(x), to=ir.DataType.UINT8) for x in (base, src))
    has_nan = op.Cast(op.ScatterElements(before, index, new, axis=dim, reduction="max"), to=BOOL)
    result = op.ScatterElements(base, index, src, axis=dim, reduction=reduction)
    return op.Where(has_nan, number(math.nan, dtype), result)


def scatter_reduce(
    self: ir.Value, dim: int, index: ir.Value, src: ir.Value, reduce: str, include_self: bool = True
) -> Any:
    dtype, translate = dtype_of(self), core.aten_scatter_reduce
    if dtype == ir.DataType.FLOAT16:  # which onnxruntime does not reduce
        wide, updates = widened(self, src)
        return op.Cast(scatter_reduce(wide, dim, index, updates, reduce, include_self), to=dtype)
    if not shape_of(self):
        self, index, src = (op.Reshape(x, [1]) for x in (self, index, src))
        self.dtype, self.shape, src.dtype = dtype, ir.Shape([1]), dtype
        return op.Squeeze(scatter_reduce(self, 0, index, src, reduce, include_self))
    src = _fitted(src, index)
    # With nothing to keep, the graph is a plain reduction, which fuses whole.
    is_blank = _is_zeros(self)
    if reduce != "mean":
        if reduce in ("amax", "amin") and dtype.is_floating_point():
            return _extreme(self, dim, index, src, reduce[1:], include_self)
        keeps = include_self or (is_blank and reduce == "sum")
        return translate(self, dim, index, src, reduce, keeps)
    wide, updates = widened(self, src)

    def add(start: int, addends: Any) -> Any:
        base = op.Expand(op.CastLike(start, updates), op.Shape(self))
        return op.ScatterElements(base, index, addends, axis=dim, reduction="add")

    totals = add(0, updates)
    counts = add(int(include_self), op.Expand(op.CastLike(1, updates), op.Shape(index)))
    totals = op.Add(totals, wide) if include_self and not is_blank else totals
    divisor = counts if include_self else op.Max(counts, op.CastLike(1, updates))
    if not dtype.is_floating_point():
        totals = op.Sub(totals, op.Mod(totals, divisor))  # PyTorch rounds down
    mean = op.Div(totals, divisor)
    if not (include_self or is_blank):
        mean = op.Where(op.Greater(counts, op.CastLike(0, updates)), mean, wide)
    return mean if wide is self else op.Cast(mean, to=dtype)


def scatter_add(self: ir.Value, dim: int, index: ir.Value, src: ir.Value) -> Any:
    return scatter_reduce(self, dim, index, src, "sum")


def index_reduce(
    self: ir.Value,
    dim: int,
    index: ir.Value,
    source: ir.Value,
    reduce: str,
    include_self: bool = True,
) -> Any:
    spread = op.Expand(along(index, dim, len(shape_of(source))), op.Shape(source))
    spread.dtype, spread.shape = index.dtype, source.shape
    return scatter_reduce(self, dim, spread, source, reduce, include_self)


def scatter(self: ir.Value, dim: int, index: ir.Value, src: ir.Value) -> Any:
    return core.aten_scatter_src(self, dim, index, _fitted(src, index))


def bincount(self: ir.Value, weights: ir.Value | None = None, minlength: Any = 0) -> Any:
    index = cast(self, INT64)
    if weights is None:
        addends = typed(op.Expand(number(1, INT64), op.Shape(index)), INT64)
    else:
        addends = cast(weights, FLOAT if weights.dtype == FLOAT else DOUBLE)
    ends = op.Concat(op.Add(index, 1), op.Reshape(minlength, [1]), axis=0)
    zeros = op.Expand(number(0, addends.dtype), op.ReduceMax(ends))
    return op.ScatterElements(zeros, index, addends, reduction="add")


def histogram(self: ir.Value, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    """With PyTorch's order of rounding, which decides the bin of a value on an edge."""
    x = flat(self)
    if min == max:
        raise NotImplementedError("histc needs a min and a max")
    low, high, count = (number(bound, x.dtype) for bound in (min, max, bins))
    x = op.Compress(x, op.And(op.GreaterOrEqual(x, low), op.LessOrEqual(x, high)))
    places = op.Cast(op.Div(op.Mul(op.Sub(x, low), count), op.Sub(high, low)), to=INT64)
    return op.Cast(bincount(typed(op.Min(places, bins - 1), INT64), None, bins), to=self.dtype)


def embedding_bag(
    weight: ir.Value,
    indices: ir.Value,
    offsets: ir.Value,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: ir.Value | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> Any:
    """The exporter's own loops over the bags. Its other results serve only the backward pass."""
    count, rows = op.Sub(op.Shape(offsets), int(include_last_offset)), op.Gather(weight, indices)
    if per_sample_weights is not None:
        rows = op.Mul(rows, op.Unsqueeze(per_sample_weights, [1]))
    bags = op.Sub(marks_passed(cast(offsets, INT64), op.Shape(indices)), 1)
    if padding_idx is not None:  # which goes to a spare bag
        bags = op.Where(op.Equal(indices, number(padding_idx, indices.dtype)), count, bags)
    shape = op.Concat(op.Add(count, 1), op.Shape(weight, start=1), axis=0)
    zeros, rows = (
        typed(x, weight.dtype, [None, None])
        for x in (op.Expand(number(0, weight.dtype), shape), rows)
    )
    result = index_reduce(zeros, 0, typed(bags, INT64), rows, ("sum", "mean", "amax")[mode], False)
    return op.Slice(result, [0], count), *(op.Identity(offsets) for _ in range(3))
