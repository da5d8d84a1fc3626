"""Rebuilding terms: substitution, and simplification under assumptions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

import numpy.typing as npt

from companionforge_rewrite.analysis import algebra, logic
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.terms import Expr, Term

_MOST_KEPT = 1024


def contents(value: Any) -> npt.NDArray[Any]:
    """Of a constant. Decoding is slow, so small ones are kept."""
    if (array := value.meta.get("contents")) is None:
        array = value.const_value.numpy()
        if array.size <= _MOST_KEPT:
            value.meta["contents"] = array
    return array  # type: ignore[no-any-return]


def load(value: Any, index: t.Index) -> Expr:
    """One element of a value: a number, if both are constant."""
    if value.const_value is not None and not any(isinstance(digit, Term) for digit in index):
        array = contents(value)
        # An index is out of range only in the arm of a choice that is not taken.
        if all(0 <= digit < size for digit, size in zip(index, array.shape, strict=True)):  # type: ignore[operator]
            return number(array[index])  # type: ignore[index]
    match index:
        case (t.Unsorted(order, row),) if order is value:
            return row
    return t.Load(value, index)


def number(scalar: Any) -> int | float:
    return int(scalar) if scalar.dtype.kind in "biu" else float(scalar)


def _polynomial(summands: Iterable[tuple[t.Index, int]]) -> Expr:
    return t.total(
        functools.reduce(algebra.multiply, factors) * count if factors else count
        for factors, count in summands
    )


_BUILDERS: dict[type[Term], Callable[..., Expr]] = {
    t.Var: algebra.variable,
    t.Load: load,
    t.Poly: _polynomial,
    t.Quotient: algebra.quotient,
    t.Remainder: algebra.remainder,
    t.Maximum: algebra.maximum,
    t.Broadcast: algebra.broadcast,
    t.Wrap: algebra.wrap,
    t.Accumulated: algebra.accumulated,
    t.Position: algebra.position,
    t.Select: logic.select,
    t.AtLeastZero: logic.at_least_zero,
    t.IsZero: logic.is_zero,
    t.Not: logic.not_,
    t.All: logic.all_,
    t.Apply: algebra.apply,
    t.Kept: algebra.kept,
}


def transform(
    expr: Expr,
    done: dict[Term, Expr],
    step: Callable[[Term], Expr | None] | None = None,
    skip: Callable[[Term], bool] | None = None,
) -> Expr:
    """Rebuild `expr` from its leaves up, with no recursion.

    `done` holds known results and gains new ones. Where `step` gives a replacement for a rebuilt
    term, that is transformed in turn. Terms that `skip` accepts are left alone.
    """

    def visit(term: Term) -> Generator[Term, None, Expr]:
        if isinstance(term, t.Select) and isinstance(term.condition, Term):
            yield term.condition
            if not isinstance(done[term.condition], Term):  # the other arm may be out of range
                arm = term.then if done[term.condition] else term.otherwise
                if isinstance(arm, Term):
                    yield arm
                return done[arm] if isinstance(arm, Term) else arm
        for child in term.children:
            if child not in done:
                yield child
        rebuilt: Expr = term
        for child in term.children:
            if done[child] is not child:
                rebuilt = _BUILDERS.get(type(term), type(term))(*_replaced(term.args, done))
                break
        replacement = step(rebuilt) if step and isinstance(rebuilt, Term) else None
        if not isinstance(replacement, Term):
            return rebuilt if replacement is None else replacement
        yield replacement
        return done[replacement]

    if not isinstance(expr, Term):
        return expr
    stack = [] if expr in done else [(expr, visit(expr))]
    while stack:
        term, visitor = stack[-1]
        try:
            child = next(visitor)
        except StopIteration as finished:
            done[term] = result = finished.value
            if step and isinstance(result, Term):
                done.setdefault(result, result)
            stack.pop()
        else:
            if child not in done:
                if skip and skip(child):
                    done[child] = child
                else:
                    stack.append((child, visit(child)))
    return done[expr]


def _replaced(args: tuple[Any, ...], done: Mapping[Term, Expr]) -> tuple[Any, ...]:
    return tuple(
        [
            _replaced(arg, done)
            if type(arg) is tuple
            else done[arg]
            if isinstance(arg, Term)
            else arg
            for arg in args
        ]
    )


def substitution(replacements: Mapping[Any, Expr]) -> Callable[[Expr], Expr]:
    """A function that puts expressions in place of terms, and shares its work between calls.

    Keys that are numbers, as the variables of axes of length 1 are, are ignored.
    """
    done: dict[Term, Expr] = {k: v for k, v in replacements.items() if isinstance(k, Term)}
    if all(isinstance(term, t.Var) for term in done):
        replaced = frozenset(done)
        return lambda expr: transform(expr, done, skip=lambda e: replaced.isdisjoint(e.variables))
    return lambda expr: transform(expr, done)


def substitute(expr: Expr, replacements: Mapping[Any, Expr]) -> Expr:
    return substitution(replacements)(expr)


def assume(conditions: Iterable[Expr], expr: Expr) -> Expr:
    """Simplify `expr` for the case that all `conditions` hold and no index is out of range."""
    known = {part for condition in conditions for part in logic.conjuncts(condition)}
    floors = [part.operand for part in known if isinstance(part, t.AtLeastZero)]

    def holds(difference: Expr) -> bool:
        return any(logic.never_negative(difference - floor) for floor in (0, *floors))

    def step(term: Term) -> Expr | None:
        if logic.is_condition(term) and (term in known or logic.not_(term) in known):
            return int(term in known)
        match term:
            case t.AtLeastZero(operand) if holds(operand) or holds(-operand - 1):
                return int(holds(operand))
            case t.Maximum(first, second) if holds(first - second):
                return first
            case t.Maximum(first, second) if holds(second - first):
                return second
            case t.Position(operand, _) if holds(operand):
                return operand
        return None

    decided: dict[Term, Expr] = {part: 1 for part in known if isinstance(part, Term)}
    return transform(expr, decided, step)
