"""Sorting, and finding the distinct values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from companionforge_rewrite.pytorch.translations.operands import (
    INT32,
    INT64,
    dtype_of,
    op,
    shape_of,
    widened,
)


def top_k(x: Any, axis: int, descending: bool) -> Any:
    """ONNX puts the lower index first among equals, so this is a stable sort."""
    return op.TopK(x, op.Gather(op.Shape(x), [axis]), axis=axis, largest=descending, sorted=True)


def sort(self: ir.Value, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    if not shape_of(self):
        return op.Identity(self), op.Constant(value_int=0)
    (keys,) = widened(self)
    if not dtype_of(self).is_floating_point():
        values, order = top_k(self if self.dtype == INT32 else keys, dim, descending)
        return (values if self.dtype in (INT32, INT64) else op.Cast(values, to=self.dtype)), order
    # TopK has no place for NaN, which PyTorch puts above all else: sort again by that.
    is_nan = op.IsNaN(keys)
    _, order = top_k(op.Where(is_nan, op.CastLike(0.0, keys), keys), dim, descending)
    _, again = top_k(op.GatherElements(op.Cast(is_nan, to=INT32), order, axis=dim), dim, descending)
    order = op.GatherElements(order, again, axis=dim)
    return op.GatherElements(self, order, axis=dim), order


def on_wide_dtypes(translate: Callable[..., Any]) -> Callable[..., Any]:
    """onnxruntime's Unique takes few dtypes."""

    def unique(self: ir.Value, *args: Any, **kwargs: Any) -> Any:
        (wide,) = widened(self)
        values, *others = translate(wide, *args, **kwargs)
        return values if wide is self else op.Cast(values, to=self.dtype), *others

    return unique
