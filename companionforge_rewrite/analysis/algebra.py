"""Integer and float operations, simplified as they are built."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from companionforge_rewrite.analysis.logic import (
    all_,
    any_,
    cases,
    is_condition,
    never_negative,
    not_,
    select,
    within,
)
from companionforge_rewrite.analysis.terms import (
    MAX_EXACT,
    Accumulated,
    Apply,
    Broadcast,
    Expr,
    Index,
    Kept,
    Maximum,
    Monomial,
    Position,
    Quotient,
    Rank,
    Remainder,
    Select,
    Selection,
    Term,
    Var,
    Wrap,
    bounds,
    dtype_bounds,
    monomials,
    polynomial,
    product,
    total,
)

FLOAT_OPS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Floor": np.floor,
    "Abs": np.abs,
    "Log": np.log,
    "Max": lambda *operands: functools.reduce(np.maximum, operands),
    "Min": lambda *operands: functools.reduce(np.minimum, operands),
    "Cast": np.asarray,
}


def variable(name: str, extent: Expr) -> Expr:
    return 0 if extent == 1 else Var(name, extent)


def extents(axes: Sequence[Expr]) -> Index:
    return tuple(axis.extent if isinstance(axis, Var) else 1 for axis in axes)


def summands(expr: Expr) -> list[Expr]:
    return [polynomial({monomial: count}) for monomial, count in monomials(expr)]


def constant_part(expr: Expr) -> int:
    return dict(monomials(expr)).get((), 0)


def divide_evenly(expr: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """Split `expr` into `whole * divisor + rest`, taking the summands that `divisor` divides."""
    if len(monomials(divisor)) != 1:
        return (1, 0) if expr == divisor else (0, expr)
    ((factors, unit),) = monomials(divisor)
    whole: dict[Monomial, int] = {}
    for monomial, count in monomials(expr):
        if not monomial and not factors:
            whole[()] = count // unit
        elif count % unit == 0 and Counter(factors) <= Counter(monomial):
            whole[tuple((Counter(monomial) - Counter(factors)).elements())] = count // unit
    result = polynomial(whole)
    return result, expr - result * divisor


def quotient(dividend: Expr, divisor: Expr) -> Expr:
    """Floor division by a positive `divisor`."""
    whole, rest = divide_evenly(dividend, divisor)
    if rest == 0 or within(rest, divisor):
        return whole
    if not isinstance(divisor, int):
        return whole + Quotient(rest, divisor)
    low, high = bounds(rest)
    if math.isfinite(low + high) and low // divisor == high // divisor:
        return whole + int(low // divisor)
    match rest:
        case Quotient(inner, first):
            return whole + quotient(inner, first * divisor)
        case Remainder(inner, int(period)) if period % divisor == 0:
            return whole + remainder(quotient(inner, divisor), period // divisor)
    for unit in sorted({math.gcd(divisor, count) for _, count in monomials(rest)} - {1})[::-1]:
        coarse, fine = divide_evenly(rest, unit)
        if within(fine, unit):
            return whole + quotient(coarse, divisor // unit)
    return whole + Quotient(rest, divisor)


def remainder(dividend: Expr, divisor: Expr) -> Expr:
    _, rest = divide_evenly(dividend, divisor)
    match quotient(rest, divisor), rest, divisor:
        case int(whole), _, _:
            return rest - divisor * whole
        case _, Remainder(inner, int(period)), int(modulus) if period % modulus == 0:
            return remainder(inner, divisor)
    return Remainder(rest, divisor)


def maximum(first: Expr, second: Expr) -> Expr:
    if is_condition(first) and is_condition(second):
        return any_((first, second))
    if is_condition(-first) and is_condition(-second):
        return -all_((-first, -second))
    for larger, other in ((first, second), (second, first)):
        if never_negative(larger - other) or (isinstance(larger, Maximum) and other in larger.args):
            return larger
    return Maximum(first, second) if isinstance(first, Term) else Maximum(second, first)


def minimum(first: Expr, second: Expr) -> Expr:
    return -maximum(-first, -second)


def broadcast(sizes: Index) -> Expr:
    parts = {p for s in sizes for p in (s.sizes if isinstance(s, Broadcast) else (s,))} - {1}
    terms = sorted((part for part in parts if isinstance(part, Term)), key=lambda p: p.serial)
    if len(parts) == len(terms) > 1:
        return Broadcast(tuple(terms))
    return next(iter(parts.difference(terms) or terms), 1)


def multiply(first: Expr, second: Expr) -> Expr:
    """An integer product, in which a mask stays recognisable."""
    for mask, other in ((first, second), (second, first)):
        if is_condition(mask) and isinstance(other, Term):
            return all_((mask, other)) if is_condition(other) else select(mask, other, 0)
    return first * second


def unwrap(expr: Expr, bits: int = 32, *, exactly: bool = False) -> Expr:
    """Drop the overflows that leave the lowest `bits` bits of a polynomial alone.

    By default those of narrower dtypes stay, since ordinary counts and coords reach them. Unless
    `exactly`, sums count as overflowing like any other integer, which a proof has to confirm.
    """

    def plain(factor: Term) -> Expr:
        if not isinstance(factor, Wrap) or factor.dtype.bitwidth < bits:
            return factor
        is_kept = exactly and isinstance(factor, Accumulated)
        return factor if is_kept else unwrap(factor.operand, bits, exactly=exactly)

    if not any(isinstance(factor, Wrap) for monomial, _ in monomials(expr) for factor in monomial):
        return expr
    return total(count * product(map(plain, monomial)) for monomial, count in monomials(expr))


def wrap(expr: Expr, dtype: ir.DataType) -> Expr:
    least, most = dtype_bounds(dtype)
    if not isinstance(expr, Term):
        return int((int(expr) - least) % 2**dtype.bitwidth + least)
    if least <= expr.low and expr.high <= most:
        return expr
    plain = unwrap(expr, dtype.bitwidth, exactly=True)
    return Wrap(expr, dtype) if plain == expr else wrap(plain, dtype)


def accumulated(result: Expr, dtype: ir.DataType, items: Index) -> Expr:
    """`result`, as a reduction of `items` gives it."""
    (least, most), (low, high) = dtype_bounds(dtype), bounds(result)
    reach = max(-low, high, sum(max(map(abs, bounds(item))) for item in items))
    is_exact = least <= low and high <= most and reach <= MAX_EXACT
    return result if is_exact else Accumulated(result, dtype, items)


def position(index: Expr, size: Expr) -> Expr:
    if isinstance(index, int):
        return index if index >= 0 else index + size
    if within(index, size):
        return index
    if within(index + size, size):
        return index + size
    if split := cases(index):
        return select(split[0], position(split[1], size), position(split[2], size))
    return Position(index, size)


def as_given(index: Expr, size: Expr) -> Expr:
    """The index to hand to an op that, like Gather, counts a negative one back from `size`."""
    return index.operand if isinstance(index, Position) and index.size == size else index


def kept(selection: Selection, rank: Expr) -> Expr:
    # A Rank is only ever read under the condition that its place was kept.
    if isinstance(rank, Position) and isinstance(rank.operand, Rank):
        rank = rank.operand
    if isinstance(rank, Rank) and rank.selection == selection:
        return rank.place
    return Kept(selection, rank)


def flatten(index: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """The row-major number of an element."""
    flat: Expr = 0
    for digit, size in zip(index, shape, strict=True):
        flat = flat * size + digit
    # The digits of a number add up to it again.
    joined = total(
        count
        * product(
            f.dividend - f.divisor * quotient(f.dividend, f.divisor)
            if isinstance(f, Remainder)
            else f
            for f in monomial
        )
        for monomial, count in monomials(flat)
    )
    return joined if _divisions(joined) < _divisions(flat) else flat


def _divisions(expr: Expr) -> int:
    return sum(isinstance(f, Quotient | Remainder) for m, _ in monomials(expr) for f in m)


def unflatten(flat: Expr, shape: Sequence[Expr]) -> Index:
    """The element with this row-major number, which must be in range."""
    digits: list[Expr] = []
    for axis in reversed(range(len(shape))):
        is_leading = all(size == 1 for size in shape[:axis])
        digits.append(flat if is_leading and shape[axis] != 1 else remainder(flat, shape[axis]))
        flat = 0 if is_leading else quotient(flat, shape[axis])
    return tuple(reversed(digits))


def apply(op: str, dtype: ir.DataType, operands: Index) -> Expr:
    """An operation on or from floats. It is worked out on numbers and on choices between them."""
    terms = [operand for operand in operands if isinstance(operand, Term)]
    if not terms and op in FLOAT_OPS:
        with np.errstate(all="ignore"):
            number = FLOAT_OPS[op](*map(np.float64, operands))  # type: ignore[arg-type]
            return np.asarray(number).astype(dtype.numpy()).item()  # type: ignore[no-any-return]
    if len(terms) == 1 and op in FLOAT_OPS and (arms := _numeric_arms(terms[0])):
        condition, *numbers = arms
        outcomes = (tuple(n if o is terms[0] else o for o in operands) for n in numbers)
        return select(condition, *(apply(op, dtype, outcome) for outcome in outcomes))
    match op, operands:
        case "Mul", (Select(mask, 0 | 1 as then, 0 | 1), other) | (
            other,
            Select(mask, 0 | 1 as then, 0 | 1),
        ):
            return select(mask if then else not_(mask), other, 0.0)
        case "Cast", (Apply("Floor", _, (Apply("Div", real, (Apply("Cast", _, (x,)), d)),)),):
            if dtype.is_integer() and _divides_exactly(x, d, real):
                return wrap(quotient(x, int(d)), dtype)  # type: ignore[arg-type]
    return Apply(op, dtype, operands)


def _numeric_arms(term: Term) -> tuple[Expr, Expr, Expr] | None:
    if is_condition(term):
        return term, 1, 0
    if isinstance(term, Select) and not any(isinstance(arm, Term) for arm in term.args[1:]):
        return term.condition, term.then, term.otherwise
    return None


def _divides_exactly(dividend: Expr, divisor: Expr, real: ir.DataType) -> bool:
    """Whether flooring a float division of integers cannot be off by one."""
    if isinstance(divisor, Term) or divisor < 1 or divisor != int(divisor):
        return False
    return max(map(abs, bounds(dividend))) + divisor < 1 << real.mantissa_bitwidth
