"""Reductions that hold on no rows, on a million, on NaN and on all 64 bits of an integer.

onnxruntime adds floats one by one in their own dtype, and integers as doubles.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from companionforge_rewrite.pytorch.translations.loops import running_product
from companionforge_rewrite.pytorch.translations.operands import (
    BOOL,
    DOUBLE,
    INT32,
    INT64,
    Axes,
    Operand,
    as_asked,
    axes_of,
    cast,
    cast_from,
    count_of,
    dtype_of,
    flat,
    is_float,
    length_of,
    number,
    op,
    shape_of,
    transposed,
    typed,
    widened,
)

MAX_UNROLLED = 16  # which covers the columns of coords, whose keys fusion must be able to read
MAX_SHORT = 4096  # a float32 sum of no more terms stays within rounding
COUNTED = "counted"  # in the `meta` of a sum along the rows of a mask: that mask


def accumulator(x: ir.Value, axes: Sequence[int]) -> Any:
    """`x` in the dtype in which to combine it along `axes`."""
    return cast(x, DOUBLE) if is_float(x) and count_of(x, axes) > MAX_SHORT else widened(x)[0]


def _reduce(op_type: str, x: Any, axes: Sequence[int], keepdim: bool = True) -> Any:
    return getattr(op, op_type)(x, list(axes), keepdims=keepdim) if axes else op.Identity(x)


def _narrowed(result: Any, wide: ir.Value, x: ir.Value) -> Any:
    return result if wide.dtype == x.dtype else op.Cast(result, to=x.dtype)


def _counting(x: ir.Value, dtype: int | None) -> Any:
    """An operand of `sum` and its kin, which take integers as int64."""
    return cast(x, INT64) if dtype in (-1, None) and not is_float(x) else as_asked(x, dtype)


def _columns(x: ir.Value, axis: int, keepdim: bool) -> list[Any]:
    """The slices along a short axis, or none."""
    count = count_of(x, [axis])
    columns = range(int(count) if count <= MAX_UNROLLED else 0)
    return [op.Gather(x, [column] if keepdim else column, axis=axis) for column in columns]


def _integer_sum(x: ir.Value, axes: list[int], keepdim: bool) -> Any:
    if len(axes) == 1 and (columns := _columns(x, axes[0], keepdim)):
        return functools.reduce(op.Add, columns)
    if dtype_of(cast_from(x)).bitwidth <= 16:  # too small to reach 2**53
        return _reduce("ReduceSum", x, axes, keepdim)
    total = transposed(x, [*(axis for axis in axes_of(x, None) if axis not in axes), *axes])
    for _ in axes:  # MatMul does work in integers
        total = op.MatMul(total, op.Expand(number(1, INT64), op.Shape(total, start=-1)))
    return op.Unsqueeze(total, axes) if keepdim and axes else op.Identity(total)


def total(self: ir.Value, dim: Axes = None, keepdim: bool = False, dtype: int | None = -1) -> Any:
    x, axes = _counting(self, dtype), axes_of(self, dim)
    wide = accumulator(x, axes)
    add = functools.partial(_reduce, "ReduceSum") if is_float(x) else _integer_sum
    result = _narrowed(add(wide, axes, keepdim), wide, x)
    if (
        (mask := cast_from(x)).dtype == BOOL
        and len(shape_of(x)) == 2
        and axes == [1]
        and x.dtype != BOOL
    ):
        result = op.Identity(result)
        result.meta[COUNTED] = mask
    return result


def average(
    x: Any, like: ir.Value, axes: Sequence[int], keepdim: bool = True, less: Operand = 0
) -> Any:
    """The sum of `x` over `less` than its count, of which `like` has the dtype and shape.

    ReduceMean gives zero for no elements, and not NaN.
    """
    if less == 0 and 0 < count_of(like, axes) < math.inf:
        return _reduce("ReduceMean", x, axes, keepdim)
    count = op.Sub(cast(length_of(like, *axes), DOUBLE), cast(less, DOUBLE))
    divisor = op.Cast(op.Max(count, number(0, DOUBLE)), to=like.dtype)
    return op.Div(_reduce("ReduceSum", x, axes, keepdim), divisor)


def mean(self: ir.Value, dim: Axes = None, keepdim: bool = False, dtype: int = -1) -> Any:
    x, axes = as_asked(self, dtype), axes_of(self, dim)
    wide = accumulator(x, axes)
    return _narrowed(average(wide, wide, axes, keepdim), wide, x)


def variance(
    self: ir.Value, dim: Axes = None, correction: Operand | None = None, keepdim: bool = False
) -> Any:
    axes = axes_of(self, dim)
    wide = accumulator(self, axes)
    centred = op.Sub(wide, average(wide, wide, axes))
    less = 1 if correction is None else correction
    return _narrowed(average(op.Mul(centred, centred), wide, axes, keepdim, less), wide, self)


def norm(
    self: ir.Value, ord: float = 2, dim: Axes = None, keepdim: bool = False, dtype: int = -1
) -> Any:
    x, axes = as_asked(self, dtype), axes_of(self, dim)
    if math.isinf(ord):
        return extreme(
            "Max" if ord > 0 else "Min", typed(op.Abs(x), x.dtype, x.shape), axes, keepdim
        )
    wide = accumulator(x, axes)
    if ord in (1, 2) and axes:
        return _narrowed(_reduce(f"ReduceL{ord:.0f}", wide, axes, keepdim), wide, x)
    if ord == 0:
        result = _reduce("ReduceSum", op.Cast(cast(x, BOOL), to=wide.dtype), axes, keepdim)
    else:
        powers = _reduce("ReduceSum", op.Pow(op.Abs(wide), number(ord, wide.dtype)), axes, keepdim)
        result = op.Pow(powers, number(1 / ord, wide.dtype))
    return _narrowed(result, wide, x)


def log_sum_exp(self: ir.Value, dim: Axes, keepdim: bool = False) -> Any:
    x, axes = self if is_float(self) else cast(self, ir.DataType.FLOAT), axes_of(self, dim)
    wide = accumulator(x, axes)
    top = _reduce("ReduceMax", wide, axes)
    top = op.Where(op.IsInf(top), number(0, wide.dtype), top)
    result = op.Add(op.Log(_reduce("ReduceSum", op.Exp(op.Sub(wide, top)), axes)), top)
    return _narrowed(op.Squeeze(result, axes) if axes and not keepdim else result, wide, x)


def running_total(self: ir.Value, dim: int, dtype: int = -1) -> Any:
    """PyTorch carries a running total of floats as a double."""
    x = _counting(self, dtype)
    wide = x if x.dtype == INT32 else cast(x, DOUBLE if is_float(x) else INT64)
    return _narrowed(op.CumSum(wide, dim) if shape_of(x) else op.Identity(wide), wide, x)


def running_products(self: ir.Value, dim: int, dtype: int = -1) -> Any:
    x = _counting(self, dtype)
    wide = cast(x, DOUBLE if is_float(x) else INT64)
    if not shape_of(x):
        return op.Identity(x)
    if columns := _columns(wide, dim, keepdim=True):
        return _narrowed(op.Concat(*itertools.accumulate(columns, op.Mul), axis=dim), wide, x)
    return _narrowed(running_product(wide, dim), wide, x)


def product(self: ir.Value, dim: int | None = None, keepdim: bool = False, dtype: int = -1) -> Any:
    x, axes = _counting(self, dtype), axes_of(self, dim)
    wide = accumulator(x, axes)
    if is_float(x) or not axes:
        return _narrowed(_reduce("ReduceProd", wide, axes, keepdim), wide, x)
    wide, dim = (flat(wide), 0) if dim is None else (wide, dim)
    if columns := _columns(wide, dim, keepdim):
        return _narrowed(functools.reduce(op.Mul, columns), wide, x)
    padded = op.Pad(wide, [1, 0], number(1, INT64), [dim])  # the product of nothing is one
    shape = [
        None if axis in axes_of(wide, dim) else size for axis, size in enumerate(shape_of(wide))
    ]
    running = running_product(typed(padded, INT64, shape), dim)
    return _narrowed(op.Gather(running, [-1] if keepdim else -1, axis=dim), wide, x)


def quantifier(op_type: str) -> Callable[..., Any]:
    """`any` by ReduceMax, which is the least integer for no elements, or `all` by ReduceMin."""

    def translate(self: ir.Value, dim: Axes = None, keepdim: bool = False) -> Any:
        axes = [] if dim is not None and dim in ([], ()) else axes_of(self, dim)
        found = _reduce(op_type, cast(cast(self, BOOL), INT32), axes, keepdim)
        holds = op.Greater(found, number(0, INT32))
        return op.Cast(holds, to=self.dtype) if self.dtype == ir.DataType.UINT8 else holds

    return translate


def _has_nan(x: ir.Value, axes: Sequence[int], keepdim: bool) -> Any:
    return op.IsNaN(_reduce("ReduceL1", x, axes, keepdim))


def extreme(kind: str, self: ir.Value, dim: Axes = None, keepdim: bool = False) -> Any:
    """`amax` or `amin`. onnxruntime passes over NaN."""
    axes, wide = axes_of(self, dim), self if self.dtype == INT32 else widened(self)[0]
    result = _reduce(f"Reduce{kind}", wide, axes, keepdim)
    if is_float(self):
        result = op.Where(_has_nan(wide, axes, keepdim), number(math.nan, wide.dtype), result)
    return _narrowed(result, wide, self)


def place_of_extreme(
    kind: str, self: ir.Value, dim: int | None = None, keepdim: bool = False
) -> Any:
    """`argmax` or `argmin`, for both of which the first NaN wins."""
    (x,), axes = widened(self), axes_of(self, dim)
    x, axis = (op.Reshape(x, [-1]), 0) if dim is None or not axes else (x, dim)
    place = getattr(op, f"Arg{kind}")(x, axis=axis, keepdims=False)
    if is_float(self):
        first_nan = op.ArgMax(op.Cast(op.IsNaN(x), to=ir.DataType.UINT8), axis=axis, keepdims=False)
        place = op.Where(_has_nan(x, [axis], keepdim=False), first_nan, place)
    return op.Unsqueeze(place, axes) if keepdim and axes else place


def extreme_and_place(kind: str, self: ir.Value, dim: int, keepdim: bool = False) -> Any:
    return extreme(kind, self, dim, keepdim), place_of_extreme(kind, self, dim, keepdim)


def distances(x1: ir.Value, x2: ir.Value, p: float, compute_mode: int | None = None) -> Any:
    """`cdist`."""
    gaps = op.Sub(op.Unsqueeze(x1, [-2]), op.Unsqueeze(x2, [-3]))
    rank = max(len(shape_of(x1)), len(shape_of(x2)))
    return norm(typed(gaps, x1.dtype, [*[None] * rank, shape_of(x1)[-1]]), p, -1)
