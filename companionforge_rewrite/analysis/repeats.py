"""Proving that no two updates of a ScatterND land on one place."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import remainder
from companionforge_rewrite.analysis.facts import Facts, Source
from companionforge_rewrite.analysis.logic import is_fixed, never_negative
from companionforge_rewrite.analysis.terms import Expr, Load, variables


def may_repeat(facts: Facts, indices: ir.Value) -> bool:
    """False is proven. Indices of both signs never are, as -1 and the last are one place."""
    shape, axes = facts.shape(indices), facts.axes(indices)
    if not shape or axes is None:
        return True
    if t.product(shape[:-1]) in (0, 1):
        return False
    if not isinstance(depth := shape[-1], int):
        return True
    if (table := facts.constant(indices)) is not None:
        table = table.reshape(-1, depth)
        columns = table[:, (table >= 0).all(axis=0) | (table < 0).all(axis=0)]
        return not columns.size or len(np.unique(columns, axis=0)) < len(table)

    def through(element: Load) -> bool:
        return facts.source(element.value) <= Source.INDICES and _listed_along(element) is None

    digits = (
        facts.expand(Load(indices, (*axes[:-1], d)), through, "repeats") for d in range(depth)
    )
    known = set(filter(_has_one_sign, digits))
    while more := set(_implied(facts, known)) - known:
        known |= more
    return not variables(*axes[:-1]) <= known


def _listed_along(element: Load) -> int | None:
    """The axis along which its value lists things that differ, if its op does so."""
    node = element.value.producer()
    if node is None or node.domain:
        return None
    match node.op_type, element.value.index():
        case "NonZero", 0:
            return 1
        case "TopK", 1:
            return node.attributes.get_int("axis", -1) % len(element.index)
        case "Unique", 0:
            return node.attributes.get_int("axis", 0) % len(element.index)
        case "Unique", 1:
            return 0
    return None


def _is_keys(element: Load) -> bool:
    node = element.value.producer()
    return node is not None and (node.op_type, element.value.index()) == ("Unique", 0)


def _has_one_sign(digit: Expr) -> bool:
    is_place = isinstance(digit, Load) and _listed_along(digit) is not None and not _is_keys(digit)
    return is_place or never_negative(digit) or never_negative(-digit - 1)


def _implied(facts: Facts, known: set[Expr]) -> Iterator[Expr]:
    """What two updates must also share, if they share all that is `known`."""

    def are_known(exprs: Iterable[Expr]) -> bool:
        return all(is_fixed(expr) or expr in known for expr in exprs)

    for term in known:
        match term:
            case t.Poly(summands):
                match [factors for factors, _ in summands if not are_known(factors)]:
                    case [(only,)]:
                        yield only
            case t.Quotient(whole, divisor) if are_known((divisor, remainder(whole, divisor))):
                yield whole
            case Load(_, index) if (axis := _listed_along(term)) is not None:
                if are_known(_rest_of_entry(facts, term, axis)):
                    yield index[axis]


def _rest_of_entry(facts: Facts, element: Load, axis: int) -> Iterable[Expr]:
    """What else it takes to tell an entry of a list: its other columns, or which list it is in."""
    node, shape = element.value.producer(), facts.shape(element.value) or ()
    if node is not None and node.op_type == "TopK":
        return (*element.index[:axis], *element.index[axis + 1 :])
    columns = (range(size) if isinstance(size, int) else [t.Var("any", size)] for size in shape)
    choices = ([element.index[axis]] if n == axis else each for n, each in enumerate(columns))
    return (Load(element.value, index) for index in itertools.product(*choices))
