"""Views: elements that are other elements, moved with no regard to data."""

from __future__ import annotations

from companionforge_rewrite.analysis.facts import Facts
from companionforge_rewrite.analysis.slicing import runs_of
from companionforge_rewrite.analysis.terms import (
    Expr,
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
    if (
        isinstance(element, Load)
        and element.value.dtype
        and element.value.dtype.is_floating_point()
    ):
        match facts.floats_from_indices(element):
            case Select(_, int() | float(), int() | float()) as choice:
                return choice
    return None


def reduced_along(facts: Facts, element: Load) -> tuple[Var, Load] | None:
    """For a sum, maximum or argmax over one axis: a variable for that axis, and what is reduced."""
    node = element.value.producer()
    if node is None or node.domain or node.op_type not in ("ReduceSum", "ReduceMax", "ArgMax"):
        return None
    x, along = (*node.inputs, None)[:2]
    given = facts.items(along) if along else node.attributes.get_ints("axes")
    axes = [node.attributes.get_int("axis") or 0] if node.op_type == "ArgMax" else given or []
    shape = facts.shape(x) if x else None
    if x is None or not shape or len(axes) != 1 or not isinstance(axes[0], int):
        return None
    axis, index = axes[0] % len(shape), element.index
    place = Var("along", shape[axis])
    return place, Load(x, (*index[:axis], place, *index[axis + len(index) - len(shape) + 1 :]))


def without_views(facts: Facts, expr: Expr) -> Expr:
    """A formula with each element replaced by the earliest that it is a plain copy of."""
    return facts.expand(expr, lambda element: is_view(facts, element), "views")


def is_view(facts: Facts, element: Load) -> bool:
    return viewed(facts, element) is not None
