"""The arithmetic that keys are made with."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from onnxscript.function_libs.torch_lib.ops import core

from companionforge_rewrite.pytorch.translations.operands import (
    INT64,
    dtype_of,
    op,
    shape_of,
    widened,
)

_MAX_ADDED = 16


def remainder(self: ir.Value, other: ir.Value | float) -> Any:
    """The exporter's own takes a number, but not a size."""
    if isinstance(other, ir.Value):
        return core.aten_remainder(self, op.CastLike(other, self))
    return core.aten_remainder_scalar(self, other)


def rounded_division(
    self: ir.Value, other: ir.Value | float, rounding_mode: str | None = None
) -> Any:
    """The exporter's own divides integers in float32, which spoils a key above 2**24."""
    if rounding_mode is None or not (dtype_of(self).is_integer() and dtype_of(other).is_integer()):
        return core.aten_div_mode(self, other, rounding_mode)
    return core.aten_floor_divide(self, other) if rounding_mode == "floor" else op.Div(self, other)


def size_quotient(a: ir.Value | float, b: ir.Value | float) -> Any:
    """`//` on Python's numbers. The exporter's own truncates, and so spoils `-(-n // 8)`."""
    return core.aten_floor_divide(*widened(a, b))


def exact_sum(
    self: ir.Value, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: int = -1
) -> Any:
    """onnxruntime sums int64 as doubles, which spoils a key that is a sum over a few columns."""
    count = shape_of(self)[dim[0]] if dim and len(dim) == 1 and shape_of(self) else None
    is_short = isinstance(count, int) and 0 < count <= _MAX_ADDED
    if not (dim and is_short and self.dtype == INT64 and dtype in (-1, INT64)):
        return core.aten_sum_dim_IntList(self, dim, keepdim, dtype)
    picks = ([column] if keepdim else column for column in range(count))  # type: ignore[arg-type]
    return functools.reduce(op.Add, (op.Gather(self, pick, axis=dim[0]) for pick in picks))


def product(inp: ir.Value, dims: Sequence[int], output_dtype: int | None = None) -> Any:
    """What `cumprod` decomposes into."""
    return op.ReduceProd(inp, dims, keepdims=False)
