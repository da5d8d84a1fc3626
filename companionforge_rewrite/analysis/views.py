"""Views: elements that are other elements, moved with no regard to data."""

from __future__ import annotations

from companionforge_rewrite.analysis.facts import Facts
from companionforge_rewrite.analysis.terms import Expr, Load, find, reads_data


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


def is_view(facts: Facts, element: Load) -> bool:
    return viewed(facts, element) is not None
