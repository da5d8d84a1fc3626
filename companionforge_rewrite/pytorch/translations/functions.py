"""Functions of floats that ONNX must spell in several steps, any of which may lose the answer."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from companionforge_rewrite.pytorch.translations.operands import (
    DOUBLE,
    FLOAT,
    cast,
    is_float,
    number,
    op,
    widened,
)


def in_doubles(function: Callable[[Any], Any]) -> Callable[..., Any]:
    """So that `log2(8)` is 3, and `log1p(1e-9)` is not 0."""
    return lambda self: op.Cast(
        function(cast(self, DOUBLE)), to=self.dtype if is_float(self) else FLOAT
    )


def logarithm(base: int) -> Callable[[Any], Any]:
    def log(x: ir.Value) -> Any:
        near = op.Div(op.Log(x), number(math.log(base), DOUBLE))
        whole = op.Round(near)
        return op.Where(op.Equal(op.Pow(number(base, DOUBLE), whole), x), whole, near)

    return log


def _or_itself(x: ir.Value, result: Any) -> Any:
    return op.Where(op.Less(op.Abs(x), number(1e-8, DOUBLE)), x, result)


def log1p(x: ir.Value) -> Any:
    return _or_itself(x, op.Log(op.Add(x, number(1, DOUBLE))))


def expm1(x: ir.Value) -> Any:
    return _or_itself(x, op.Sub(op.Exp(x), number(1, DOUBLE)))


def atan2(self: ir.Value, other: ir.Value) -> Any:
    """The exporter's own puts the negative x axis at -pi, and so in a range image's other end."""

    y, x = widened(self, other)
    rise, run = op.Abs(y), op.Abs(x)
    slope = op.Where(op.Equal(rise, run), op.Sign(rise), op.Div(rise, run))
    acute = op.Cast(op.Atan(op.Cast(slope, to=FLOAT)), to=y.dtype)  # it has no kernel for doubles
    turn = op.Where(sign_bit(x), op.Sub(number(math.pi, y.dtype), acute), acute)
    return op.Cast(op.Where(sign_bit(y), op.Neg(turn), turn), to=self.dtype)


def sign_bit(self: ir.Value) -> Any:
    """It is set in -0.0 too."""
    (x,) = widened(self)
    return op.Less(op.Add(x, op.Reciprocal(x)) if is_float(x) else x, number(0, x.dtype))


def copy_sign(self: ir.Value, other: ir.Value) -> Any:
    return op.Mul(op.Abs(self), op.Cast(op.Where(sign_bit(other), -1.0, 1.0), to=self.dtype))


def is_inf(self: ir.Value) -> Any:
    """The exporter's own narrows doubles first."""
    return op.IsInf(cast(self, DOUBLE if self.dtype == DOUBLE else FLOAT))


def log_sigmoid(self: ir.Value) -> Any:
    return op.Neg(op.Softplus(op.Neg(self)))


def log_add_exp(self: ir.Value, other: ir.Value) -> Any:
    a, b = widened(self, other)
    gap = op.Where(
        op.Equal(a, b), number(0, a.dtype), op.Abs(op.Sub(a, b))
    )  # as for two infinities
    rest = op.Log(op.Add(op.Exp(op.Neg(gap)), number(1, a.dtype)))
    return op.Cast(op.Add(op.Max(a, b), rest), to=self.dtype)


def hypotenuse(self: ir.Value, other: ir.Value) -> Any:
    a, b = cast(self, DOUBLE), cast(other, DOUBLE)
    length = op.Sqrt(op.Add(op.Mul(a, a), op.Mul(b, b)))
    is_infinite = op.Or(op.IsInf(a), op.IsInf(b))
    return op.Cast(op.Where(is_infinite, number(math.inf, DOUBLE), length), to=self.dtype)
