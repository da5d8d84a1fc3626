"""Views: elements that are other elements, moved with no regard to data."""

from __future__ import annotations

import onnx_ir as ir

from companionforge_rewrite.analysis.facts import Facts, Source
from companionforge_rewrite.analysis.slicing import runs_of
from companionforge_rewrite.analysis.terms import (
    Expr,
    Index,
    Load,
    Quotient,
    Select,
    Var,
    find,
    reads_data,
    variables,
)


def unfold(facts: Facts, element: Load) -> Expr | None:
    """An element's definition, with its static parts worked out."""

    def compute() -> Expr | None:
        found = facts.definition(element)
        return None if found is None else facts.settle(found)

    return facts.remember(element, compute)


def viewed(facts: Facts, element: Load) -> Load | None:
    """The element that this one is a plain copy of, one node back."""
    found = unfold(facts, element)
    if not isinstance(found, Load):
        return None
    is_gather = reads_data(*found.index) and set(find(Load, *found.index)) - set(
        find(Load, element)
    )
    return None if is_gather else found


def behind_views(facts: Facts, element: Expr) -> Expr:
    """The earliest element that this one is a plain copy of."""
    while isinstance(element, Load) and (earlier := viewed(facts, element)) is not None:
        element = earlier
    return element


def sliced_from(facts: Facts, element: Expr) -> Expr:
    """As `behind_views`, but only as far as a Reshape, Slice and Transpose can stand for."""
    earlier = element if isinstance(element, Load) else None
    while earlier is not None:
        runs = runs_of(earlier.index, facts.shape(earlier.value) or ())
        # An axis that was merged from several, as a subdivision's rows are, is best left so.
        is_split = bool(find(Quotient, *earlier.index))
        if runs is not None and earlier.variables == variables(element) and not is_split:
            element = earlier
        earlier = viewed(facts, earlier)
    return element


def as_choice(facts: Facts, element: Expr) -> Select | None:
    """A float that is one of two numbers, as a mask is, in that form."""

    def is_float(part: Load) -> bool:
        return part.value.dtype is not None and part.value.dtype.is_floating_point()

    if isinstance(element, Load) and is_float(element):
        is_from_indices = facts.source(element.value) == Source.INDICES
        match facts.expand(element, is_float, "floats") if is_from_indices else None:
            case Select(_, int() | float(), int() | float()) as choice:
                return choice
    return None


def counted_along(facts: Facts, total: ir.Value) -> tuple[Index, Var, Load] | None:
    """For a ReduceSum over one axis: its own axes, a variable for that one, and the summand."""
    node, axes = total.producer(), facts.axes(total)
    if node is None or node.op_type != "ReduceSum" or axes is None or len(node.inputs) < 2:
        return None
    x, along = node.inputs
    shape = facts.shape(x) if x else None
    match facts.items(along) if along else None:
        case (int(axis),) if x and shape:
            axis %= len(shape)
            place = Var("place", shape[axis])
            after = axes[axis + len(axes) - len(shape) + 1 :]
            return axes, place, Load(x, (*axes[:axis], place, *after))
    return None


def without_views(facts: Facts, expr: Expr) -> Expr:
    """A formula with each element replaced by the earliest that it is a plain copy of."""
    return facts.expand(expr, lambda element: is_view(facts, element), "views")


def is_view(facts: Facts, element: Load) -> bool:
    return viewed(facts, element) is not None
