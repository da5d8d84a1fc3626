"""Python's own numbers, as worked out from sizes and `item()`, and the tensors made from them.

Python's floats are doubles, but the exporter declares them float32. So each is given to it
`rounded`, and whatever takes a number asks for the `exact` one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from companionforge_rewrite.pytorch.translations.operands import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT64,
    Operand,
    cast,
    dtype_of,
    exact,
    is_float,
    op,
    rounded,
    typed,
)


def _result(x: Any, dtype: ir.DataType) -> Any:
    return rounded(typed(x, DOUBLE, ()), FLOAT) if dtype == DOUBLE else x


def _promoted(*operands: Operand, to: ir.DataType | None = None) -> list[Any]:
    dtype = to or (DOUBLE if any(map(is_float, operands)) else INT64)
    return [cast(exact(x), dtype) for x in operands]


def arithmetic(function: Callable[..., Any], to: ir.DataType | None = None) -> Callable[..., Any]:
    """An operator whose result is a float if an operand is, or if it takes them `to` DOUBLE."""

    def translate(*operands: Operand) -> Any:
        values = _promoted(*operands, to=to)
        return _result(function(*values), values[0].dtype)

    return translate


def comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: function(*_promoted(a, b))


def to_integer(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: op.Cast(function(exact(x)) if is_float(x) else x, to=INT64)


def round_(x: ir.Value, ndigits: int | None = None) -> Any:
    if ndigits is not None:
        raise NotImplementedError("round(x, ndigits) rounds in decimal, which ONNX cannot")
    return to_integer(op.Round)(x)


def choice(condition: ir.Value, a: Operand, b: Operand) -> Any:
    if dtype_of(a) == BOOL:
        return op.Cast(op.Where(condition, *_promoted(a, b)), to=BOOL)
    return arithmetic(lambda a, b: op.Where(condition, a, b))(a, b)


def item(self: ir.Value) -> Any:
    dtype = DOUBLE if is_float(self) else BOOL if self.dtype == BOOL else INT64
    return _result(op.Cast(op.Gather(op.Reshape(self, [-1]), 0), to=dtype), dtype)


def scalar_tensor(s: Operand, dtype: int = -1, **_: Any) -> Any:
    return rounded(exact(s), FLOAT if dtype == -1 else ir.DataType(dtype))


def full(size: Any, fill_value: Operand, dtype: int = -1, **_: Any) -> Any:
    default = FLOAT if is_float(fill_value) else dtype_of(fill_value)
    fill = scalar_tensor(fill_value, default if dtype == -1 else dtype)
    return op.Expand(fill, op.Cast(size, to=INT64))


def arange(*bounds: Operand, dtype: int = -1, **_: Any) -> Any:
    """onnxruntime's Range adds up its steps, and so drifts on floats."""
    start, end, step = _promoted(*((0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]))
    to = ir.DataType(dtype) if dtype != -1 else FLOAT if is_float(start) else INT64
    if not is_float(start):
        return cast(typed(op.Range(start, end, step), INT64), to)
    if not to.is_floating_point():
        raise NotImplementedError("arange of integers takes integer bounds")
    count = op.Cast(op.Ceil(op.Div(op.Sub(end, start), step)), to=INT64)
    steps = op.Cast(op.Range(0, count, 1), to=DOUBLE)
    return op.Cast(op.Add(start, op.Mul(steps, step)), to=to)


def full_like(self: ir.Value, fill_value: Operand, dtype: int = -1, **_: Any) -> Any:
    return new_full(self, op.Shape(self), fill_value, dtype)


def new_full(self: ir.Value, size: Any, fill_value: Operand, dtype: int = -1, **_: Any) -> Any:
    return full(size, fill_value, dtype_of(self) if dtype == -1 else dtype)
