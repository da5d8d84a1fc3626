"""Changes of layout that must hold for no rows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from onnxscript.function_libs.torch_lib.ops import core

from companionforge_rewrite.pytorch.translations.operands import (
    INT64,
    Axes,
    axes_of,
    cast,
    count_of,
    dtype_of,
    length_of,
    number,
    op,
    reshaped,
    shape_of,
)
from companionforge_rewrite.pytorch.translations.reductions import COUNTED


def _size(x: ir.Value, *axes: int) -> Any:
    count = count_of(x, axes)
    return count if isinstance(count, int) else length_of(x, *axes)


def _with_sizes(x: Any, like: ir.Value, axes: Sequence[int], sizes: Sequence[Any]) -> Any:
    """`x` in the shape of `like`, but with `sizes` in place of some adjacent axes."""
    before, after = range(axes[0]), range(axes[-1] + 1, len(shape_of(like)))
    return reshaped(
        x, [*(_size(like, a) for a in before), *sizes, *(_size(like, a) for a in after)]
    )


def flatten(self: ir.Value, start_dim: int = 0, end_dim: int = -1) -> Any:
    if not shape_of(self):
        return op.Reshape(self, [1])
    first, last = axes_of(self, [start_dim, end_dim])
    axes = range(first, last + 1)
    return _with_sizes(self, self, axes, [_size(self, *axes)])


def unflatten(self: ir.Value, dim: int, sizes: Sequence[Any]) -> Any:
    given = [size for size in sizes if size != -1]
    rest = functools.reduce(op.Div, given, length_of(self, dim))
    return _with_sizes(self, self, axes_of(self, dim), [rest if n == -1 else n for n in sizes])


def repeat_each(
    self: ir.Value, repeats: Any, dim: int | None = None, output_size: Any = None
) -> Any:
    axes = axes_of(self, dim) or [0]
    spread = op.Unsqueeze(self, [axes[-1] + 1 if shape_of(self) else 0])
    counts = [repeats, *[1] * (len(shape_of(self)) - axes[-1] - 1)]
    if dim is None:
        return op.Reshape(op.Expand(spread, counts), [-1])
    return _with_sizes(
        op.Expand(spread, counts), self, axes, [op.Mul(length_of(self, dim), repeats)]
    )


def repeated_places(repeats: ir.Value, output_size: Any = None) -> Any:
    """Each place, as often as it says. The exporter's own compares each with every output."""
    if (mask := repeats.meta.get(COUNTED)) is not None:  # in this form, a subdivision fuses
        return op.Cast(op.Gather(op.NonZero(mask), 0), to=dtype_of(repeats))
    ends = op.CumSum(cast(repeats, INT64), 0)
    return op.Cast(marks_passed(ends, op.ReduceMax(op.Pad(ends, [1, 0]))), to=dtype_of(repeats))


def marks_passed(marks: ir.Value, length: ir.Value) -> Any:
    """For each place below `length`, which has one element, how many marks are not beyond it."""
    zeros = op.Expand(number(0, INT64), op.Add(length, 1))
    marked = op.ScatterElements(
        zeros, marks, op.Expand(number(1, INT64), op.Shape(marks)), reduction="add"
    )
    return op.CumSum(op.Slice(marked, [0], length), 0)


def roll(self: ir.Value, shifts: Any, dims: Axes = ()) -> Any:
    shifts = shifts if isinstance(shifts, Sequence) else [shifts]
    axes = [dims] if isinstance(dims, int) else dims
    result = self if axes else op.Reshape(self, [-1])
    for shift, axis in zip(shifts, axes or [0], strict=True):
        length = length_of(result, axis)
        cut = op.Reshape(op.Mod(op.Neg(shift), op.Max(length, 1)), [1])
        tail, head = op.Slice(result, cut, [2**62], [axis]), op.Slice(result, [0], cut, [axis])
        result = op.Concat(tail, head, axis=axis)
    return result if axes else reshaped(result, op.Shape(self))


def narrow(self: ir.Value, dim: int, start: Any, length: Any) -> Any:
    """A negative start that is followed to the end would end at zero."""
    return core.aten_slice(core.aten_slice(self, dim, start), dim, 0, length)


def copy(self: ir.Value, src: ir.Value, non_blocking: bool = False) -> Any:
    result = op.Cast(src, to=self.dtype)
    return result if self.shape == src.shape else op.Expand(result, op.Shape(self))


def diagonal(self: ir.Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    """The exporter's own multiplies by a mask and sums, which spreads NaN and rounds integers."""
    (rows,), (columns,) = axes_of(self, dim1), axes_of(self, dim2)
    others = [axis for axis in axes_of(self, None) if axis not in (rows, columns)]
    row, column, width = max(-offset, 0), max(offset, 0), length_of(self, columns)
    count = op.Min(op.Sub(length_of(self, rows), row), op.Sub(width, column))
    line = op.Range(0, count, 1)
    sizes = [*(_size(self, axis) for axis in others), length_of(self, rows, columns)]
    flat = reshaped(op.Transpose(self, perm=[*others, rows, columns]), sizes)
    return op.Gather(flat, op.Add(op.Mul(op.Add(line, row), width), op.Add(line, column)), axis=-1)


def squeeze(self: ir.Value, dim: Axes) -> Any:
    """PyTorch leaves an axis that is longer than 1."""
    axes = [axis for axis in axes_of(self, dim) if shape_of(self)[axis] == 1]
    return op.Squeeze(self, axes) if axes else op.Identity(self)
