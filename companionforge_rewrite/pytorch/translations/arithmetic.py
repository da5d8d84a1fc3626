"""Arithmetic on each element, where a last bit decides a cell or a key."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.function_libs.torch_lib.ops import core

from companionforge_rewrite.pytorch.translations.operands import (
    BOOL,
    FLOAT,
    FLOAT16,
    INT32,
    Operand,
    cast,
    cast_from,
    dtype_of,
    exact,
    is_float,
    number,
    op,
    typed,
)


def _alike(a: Operand, b: Operand) -> list[Any]:
    """Both in the dtype of the tensor among them. The exporter has promoted two tensors."""
    dtype = dtype_of(a if isinstance(a, ir.Value) else b)
    return [cast(x, dtype) for x in (a, b)]


def _in_float32(function: Callable[..., Any], a: Operand, b: Operand) -> Any:
    """PyTorch works on float16 in float32, and does not round a number to float16 first."""
    a, b = _alike(a, b)
    if a.dtype != FLOAT16:
        return function(a, b)
    return op.Cast(function(cast(exact(a), FLOAT), cast(exact(b), FLOAT)), to=FLOAT16)


def scaling(translate: Callable[..., Any]) -> Callable[..., Any]:
    """`*` or `/`, which needs float32 only for a number that float16 does not hold."""

    def is_rounded(x: Operand) -> bool:
        given = exact(x)
        if isinstance(given, ir.Value):
            return given is not x or given.dtype != FLOAT16
        with np.errstate(over="ignore"):
            return float(np.float16(given)) != float(given)

    def scale(self: ir.Value, other: Operand) -> Any:
        if self.dtype == FLOAT16 and (is_rounded(self) or is_rounded(other)):
            return _in_float32(translate, self, other)
        return translate(*_alike(self, other))

    return scale


def _truncated(a: ir.Value, b: ir.Value) -> tuple[Any, Any]:
    """`fmod(a, b)`, which is exact, and whether its quotient is above the floor."""
    rest, zero = op.Mod(a, b, fmod=1), number(0, a.dtype)
    return rest, op.Less(op.Mul(op.Sign(b), rest), zero)


def _float_remainder(a: ir.Value, b: ir.Value) -> Any:
    rest, is_above = _truncated(a, b)
    return op.Where(is_above, op.Add(rest, b), rest)


def _float_quotient(a: ir.Value, b: ir.Value) -> Any:
    """Python's `//`. The floor of `a / b` is too high where that rounds up, as for 1 // 0.1."""
    divisor = exact(b)
    is_binary = not isinstance(divisor, ir.Value) and math.frexp(divisor)[0] == 0.5
    if is_binary and not is_float(cast_from(a)):  # nothing rounds, and fusion reads this form
        return op.Floor(op.Div(a, b))
    rest, is_above = _truncated(a, b)
    near = op.Sub(op.Div(op.Sub(a, rest), b), op.Cast(is_above, to=a.dtype))
    floor = op.Floor(near)
    is_short = op.Greater(op.Sub(near, floor), number(0.5, a.dtype))
    whole = op.Add(floor, op.Cast(is_short, to=a.dtype))
    return op.Where(op.Equal(b, number(0, a.dtype)), op.Div(a, b), whole)


def floor_divide(self: Operand, other: Operand) -> Any:
    if isinstance(self, ir.Value) and is_float(other) and not is_float(self):
        self = cast(self, FLOAT)
    a, b = _alike(self, other)
    return _in_float32(_float_quotient, a, b) if is_float(a) else core.aten_floor_divide(a, b)


def remainder(self: Operand, other: Operand) -> Any:
    a, b = _alike(self, other)
    if a.dtype == FLOAT16:  # here PyTorch does round a number first
        return op.Cast(_float_remainder(cast(a, FLOAT), cast(b, FLOAT)), to=FLOAT16)
    return _float_remainder(a, b) if is_float(a) else op.Mod(a, b)


def fmod(self: ir.Value, other: Operand) -> Any:
    a, b = _alike(self, other)
    return op.Mod(a, b, fmod=1) if is_float(a) else op.Sub(a, op.Mul(op.Div(a, b), b))


def divide(self: ir.Value, other: Operand, rounding_mode: str | None = None) -> Any:
    """The exporter's own divides integers in float32, which spoils a key above 2**24."""
    if rounding_mode == "floor":
        return floor_divide(self, other)
    if rounding_mode is None:
        return scaling(op.Div)(self if is_float(self) else cast(self, FLOAT), other)
    if is_float(self):
        return _in_float32(lambda a, b: core.aten_trunc(op.Div(a, b)), self, other)
    return op.Div(*_alike(self, other))


def shift(translate: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: translate(*_alike(self, other))


def relu(self: ir.Value) -> Any:
    return op.Relu(self) if is_float(self) else op.Max(self, number(0, self.dtype))


def sign(self: ir.Value) -> Any:
    """PyTorch gives NaN the sign 0."""
    if not is_float(self):
        return core.aten_sign(self)
    return op.Where(op.IsNaN(self), number(0, self.dtype), typed(op.Sign(self), self.dtype))


def clamp(self: ir.Value, min: Operand | None = None, max: Operand | None = None) -> Any:
    """Clip takes a missing bound to be the largest finite number, and so clamps infinity."""
    low, high = (None if x is None else cast(exact(x), dtype_of(self)) for x in (min, max))
    if low is not None and high is not None:
        return op.Clip(self, low, high)
    return op.Max(self, low) if high is None else op.Min(self, high)


def number_among(op_type: str) -> Callable[..., Any]:
    """`fmax` or `fmin`, which pass over NaN."""

    def translate(a: ir.Value, b: ir.Value) -> Any:
        both = getattr(op, op_type)(a, b)
        return op.Where(op.IsNaN(a), b, op.Where(op.IsNaN(b), a, both)) if is_float(a) else both

    return translate


def where(condition: ir.Value, self: Operand, other: Operand) -> Any:
    """onnxruntime has no Where for masks and narrow integers."""
    a, b = _alike(self, other)
    if a.dtype == BOOL:
        return op.Or(op.And(condition, a), op.And(op.Not(condition), b))
    if a.dtype.is_integer() and a.dtype.bitwidth < 32:
        return op.Cast(op.Where(condition, cast(a, INT32), cast(b, INT32)), to=a.dtype)
    return op.Where(condition, a, b)


def masked_fill(self: ir.Value, mask: ir.Value, value: Operand) -> Any:
    return where(mask, cast(exact(value), dtype_of(self)), self)


def add(self: ir.Value, other: Operand, alpha: Operand = 1) -> Any:
    a, b = _alike(self, other)
    if a.dtype == BOOL:
        return op.Or(a, b) if alpha else op.Identity(a)
    return op.Add(a, b if alpha == 1 else op.Mul(b, cast(exact(alpha), a.dtype)))
