"""Floor division, which exporters build from ONNX's truncating Div and a correction."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from companionforge_rewrite import Stage, rule
from companionforge_rewrite.analysis import INTERNAL_DOMAIN, Facts
from companionforge_rewrite.analysis.algebra import remainder
from companionforge_rewrite.analysis.logic import all_, at_least_zero, is_zero, not_
from companionforge_rewrite.analysis.operators.elementwise import is_divisor
from companionforge_rewrite.analysis.terms import Expr
from companionforge_rewrite.analysis.transform import load


def _floor_division(op: Any, out: ir.Value, x: ir.Value, d: ir.Value, flag: ir.Value) -> Any:
    """FloorDiv(x, d), if `flag` holds exactly where truncation rounded up."""
    facts = Facts.of(out)
    axes = facts.axes(out)
    if axes is None or out.dtype is None or not out.dtype.is_integer():
        return None

    def element(value: ir.Value) -> Expr:
        shape = facts.shape(value) or ()
        index = (
            0 if n == 1 else i for i, n in zip(axes[len(axes) - len(shape) :], shape, strict=True)
        )
        return facts.expand(
            load(value, tuple(index)), lambda e: facts.order(e.value) > facts.order(x)
        )

    dividend, divisor = element(x), element(d)
    if not is_divisor(divisor) or facts.shape(out) != facts.shape(x):
        return None
    inexact = not_(is_zero(remainder(dividend, divisor)))
    # Whether zero counts as negative makes no difference, as it divides exactly.
    rounded_up = [all_((at_least_zero(top - dividend), inexact)) for top in (-1, 0)]
    return op.FloorDiv(x, d, _domain=INTERNAL_DOMAIN) if element(flag) in rounded_up else None


def _minus_flag(op: Any, x: Any, d: Any, flag: Any) -> Any:
    return op.Sub(op.Div(x, d), flag, _outputs=["out"])


@rule("canonical.floor_div.subtract", Stage.CANONICALISE, _minus_flag)
def subtract(op: Any, out: ir.Value, x: ir.Value, d: ir.Value, flag: ir.Value) -> Any:
    """x / d - (x < 0 and x % d != 0) = x // d"""
    return _floor_division(op, out, x, d, flag)


def _one_less_where(op: Any, x: Any, d: Any, flag: Any, one: Any) -> Any:
    truncated = op.Div(x, d)
    return op.Where(flag, op.Sub(truncated, one), truncated, _outputs=["out"])


@rule("canonical.floor_div.where", Stage.CANONICALISE, _one_less_where)
def where(op: Any, out: ir.Value, x: ir.Value, d: ir.Value, flag: ir.Value, one: ir.Value) -> Any:
    """Where(x < 0 and x % d != 0, x / d - 1, x / d) = x // d"""
    return _floor_division(op, out, x, d, flag) if Facts.of(out).items(one) == (1,) else None


RULES = [subtract, where]
