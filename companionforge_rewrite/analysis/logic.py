"""Conditions and choices, simplified as they are built."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from companionforge_rewrite.analysis.terms import (
    All,
    Apply,
    AtLeastZero,
    Condition,
    Expr,
    IsZero,
    Load,
    Maximum,
    Not,
    Select,
    Term,
    Wrap,
    bounds,
    monomials,
    polynomial,
    product,
    reads_data,
    total,
    variables,
)


def is_condition(expr: Expr) -> bool:
    return isinstance(expr, Condition) or (
        isinstance(expr, Load) and expr.value.dtype == ir.DataType.BOOL
    )


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    if isinstance(condition, All):
        return condition.conditions
    return () if condition == 1 else (condition,)


def not_(condition: Expr) -> Expr:
    match condition:
        case Not(operand):
            return operand
        case AtLeastZero(operand):
            return AtLeastZero(-operand - 1)
        case Term():
            return Not(condition)
    return int(not condition)


def all_(conditions: Iterable[Expr]) -> Expr:
    parts: set[Term] = set()
    for condition in conditions:
        for part in conjuncts(condition):
            if not isinstance(part, Term):
                return 0
            parts.add(part)
    # `a and (a or b)` is `a`.
    parts -= {
        part
        for part in parts
        if isinstance(part, Not)
        and isinstance(part.operand, All)
        and not parts.isdisjoint(map(not_, part.operand.conditions))
    }
    if len(parts) < 2:
        return parts.pop() if parts else 1
    return All(tuple(sorted(parts, key=lambda part: part.serial)))


def any_(conditions: Iterable[Expr]) -> Expr:
    return not_(all_(map(not_, conditions)))


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if not isinstance(condition, Term):
        return then if condition else otherwise
    if then == otherwise:
        return then
    if isinstance(condition, Not):
        return select(condition.operand, otherwise, then)
    match then:
        case Apply("Cast", _, (Term() as integer,)) if isinstance(condition, IsZero):
            then = 0.0 if math.isfinite(integer.low) and is_zero(integer) is condition else then
    if isinstance(then, Select) and then.condition is condition:
        return select(condition, then.then, otherwise)
    if isinstance(otherwise, Select) and otherwise.condition is condition:
        return select(condition, then, otherwise.otherwise)
    return Select(condition, then, otherwise)


def choose(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """`select`, where the arms are conditions too."""
    if not isinstance(condition, Term):
        return then if condition else otherwise
    if not isinstance(then, Term):
        return any_((condition, otherwise)) if then else all_((not_(condition), otherwise))
    if not isinstance(otherwise, Term):
        return any_((not_(condition), then)) if otherwise else all_((condition, then))
    return any_((all_((condition, then)), all_((not_(condition), otherwise))))


def is_fixed(expr: Expr) -> bool:
    """Whether it is made of numbers and sizes alone."""
    return not (reads_data(expr) or variables(expr))


def never_negative(expr: Expr) -> bool:
    """Whether `expr >= 0` follows from the bounds of its parts. False means unproven."""
    low, high = bounds(expr)
    if low >= 0 or high < 0:
        return low >= 0
    # Put each subtracted position at its last value, which cancels against the size it is below.
    if not any(count < 0 and f.limit() is not None for m, count in monomials(expr) for f in m):
        return False
    worst = []
    for monomial, coefficient in monomials(expr):
        factors: Iterable[Expr] = monomial
        if coefficient < 0 and all(factor.low >= 0 for factor in monomial):
            factors = (f if (limit := f.limit()) is None else limit - 1 for f in monomial)
        worst.append(product(factors) * coefficient)
    return bounds(total(worst))[0] >= 0


def within(expr: Expr, size: Expr) -> bool:
    """Whether `0 <= expr < size` is proven."""
    return never_negative(expr) and never_negative(size - expr - 1)


def at_least_zero(expr: Expr) -> Expr:
    if never_negative(expr):
        return 1
    if never_negative(-expr - 1):
        return 0
    if split := cases(expr):
        return choose(split[0], at_least_zero(split[1]), at_least_zero(split[2]))
    parts = dict(monomials(expr))
    constant = parts.pop((), 0)
    match list(parts.items()):
        case [((Maximum(first, second),), count)] if not (is_fixed(first) or is_fixed(second)):
            each = [at_least_zero(operand * count + constant) for operand in (first, second)]
            return any_(each) if count > 0 else all_(each)
    if all(len(monomial) == 1 and is_condition(monomial[0]) for monomial in parts):
        # A count of conditions, compared with one of its ends.
        helps = [m[0] if count > 0 else not_(m[0]) for m, count in parts.items()]
        (low, high), least = bounds(expr), min(map(abs, parts.values()))
        if high < least:
            return all_(helps)
        if low + least >= 0:
            return any_(helps)
    unit = math.gcd(*parts.values())
    return AtLeastZero(polynomial({m: c // unit for m, c in parts.items()}) + constant // unit)


def in_range(expr: Expr, size: Expr) -> Expr:
    return all_((at_least_zero(expr), at_least_zero(size - 1 - expr)))


def is_zero(expr: Expr) -> Expr:
    if never_negative(expr):
        return at_least_zero(-expr)
    if never_negative(-expr):
        return at_least_zero(expr)
    if is_condition(expr):
        return not_(expr)
    if type(expr) is Wrap and max(map(abs, bounds(expr.operand))) < 2**expr.dtype.bitwidth:
        return is_zero(expr.operand)
    if split := cases(expr):
        return choose(split[0], is_zero(split[1]), is_zero(split[2]))
    return IsZero(expr if monomials(expr)[-1][1] > 0 else -expr)


def piecewise(at: Expr, starts: Sequence[Expr], piece: Callable[[int], Expr]) -> Expr:
    """`piece(i)` for the last `i` with `starts[i] <= at`."""

    def among(first: int, stop: int) -> Expr:
        if stop - first == 1:
            return piece(first)
        middle = (first + stop) // 2
        later = at_least_zero(at - starts[middle])
        if isinstance(later, int):
            return among(middle, stop) if later else among(first, middle)
        return select(later, among(middle, stop), among(first, middle))

    return among(0, len(starts))


def cases(expr: Expr) -> tuple[Expr, Expr, Expr] | None:
    """Read `expr` as a choice with a fixed arm, such as a row or -1, whose outcomes go apart."""
    for monomial, count in monomials(expr):
        match monomial:
            case (Select(condition, then, otherwise) as choice,):
                rest = expr - choice * count
                if is_fixed(rest) and (is_fixed(then) or is_fixed(otherwise)):
                    return condition, rest + then * count, rest + otherwise * count
    return None
