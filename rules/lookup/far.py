"""Proving that a condition fails for all values of a column beyond some range."""

from __future__ import annotations

from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.evaluate import can_evaluate, evaluate
from companionforge_rewrite.analysis.logic import all_, conjuncts
from companionforge_rewrite.analysis.terms import Expr
from companionforge_rewrite.analysis.transform import substitute

_ENDS = 2**12  # so many values are tried one by one at each end of a dtype, where sums overflow


def fails_beyond(condition: Expr, element: t.Load, near: range, whole: range) -> bool:
    """Whether `condition` fails wherever `element` is in `whole` and not in `near`."""
    inner = range(whole.start + _ENDS, whole.stop - _ENDS)
    spans = [(whole.start, inner.start), (inner.start, near.start)]
    spans += [(near.stop, inner.stop), (inner.stop, whole.stop)]
    for start, stop in spans:
        value = t.Var("far", stop - start)
        if not _never(substitute(condition, {element: value + start}), value, stop - start):
            return False
    return True


def _never(condition: Expr, value: t.Var, count: int) -> bool:
    if condition == 0:
        return True
    tests = [x for x in conjuncts(condition) if t.variables(x) == {value} and can_evaluate(x)]
    if count <= _ENDS:
        return not evaluate(all_(tests), (value,)).any()
    end = t.Var("end", 2)
    return any(
        not evaluate(substitute(test, {value: end * (count - 1)}), (end,)).any()
        for test in tests
        if _is_monotonic(test)
    )


def _is_monotonic(expr: Expr) -> bool:
    """Of a formula in one variable. Bounds miss those that divide in floats, as exporters do."""
    match expr:
        case t.Var():
            return True
        case t.Poly():
            factors = [factors for factors, _ in t.monomials(expr) if factors]
            return len(factors) == len(factors[0]) == 1 and _is_monotonic(factors[0][0])
        case (
            t.AtLeastZero(operand)
            | t.Quotient(operand, int())
            | t.Apply("Floor" | "Ceil", _, (operand,))
            | t.Apply("Add" | "Sub" | "Mul" | "Div", _, (operand, int() | float()))
        ):
            return _is_monotonic(operand)
        case t.Apply("Cast", dtype, (operand,)):
            return dtype.bitwidth >= 32 and _is_monotonic(operand)
    return False
