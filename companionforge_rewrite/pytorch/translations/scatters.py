"""Scatters that reduce."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.function_libs.torch_lib.ops import core

from companionforge_rewrite.pytorch.translations.operands import (
    along,
    dtype_of,
    op,
    shape_of,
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
    if index.shape != src.shape:  # PyTorch ignores the rest of a larger `src`
        src = op.Slice(src, [0] * len(shape_of(self)), op.Shape(index))
        src.dtype = dtype
    # With nothing to keep, the graph is a plain reduction, which fuses whole.
    is_blank = _is_zeros(self)
    if reduce != "mean":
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
