"""Tensors with one row for each place that a mask keeps."""

from __future__ import annotations

import onnx_ir as ir

from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.terms import Expr
from companionforge_rewrite.analysis.transform import substitute
from companionforge_rewrite.graphs import ancestors


def counts_in(facts: Facts, value: ir.Value) -> list[t.Size]:
    """The numbers of kept places that a value's shape depends on."""
    sizes = t.find(t.Size, *(facts.shape(value) or ()))
    return [size for size in sizes if size in facts.sizes.kept_of]


def unselect(
    facts: Facts, exprs: list[Expr], entry: t.Var, stop: ir.Value | None
) -> tuple[t.Var, list[Expr], list[Expr]]:
    """Rewrite formulas in a list's `entry` as formulas in the place that it was kept from.

    Lists may be selected from lists. Returns the place, the formulas, and the masks that keep it.
    """
    masks: list[Expr] = []
    while True:
        kept = [k for k in t.find(t.Kept, *exprs, *masks) if k.rank == entry]
        if len(kept) != 1 or facts.sizes.resolve(kept[0].selection.count) != entry.extent:
            return entry, exprs, masks
        selection = kept[0].selection
        place = t.Var(f"{entry.name}'", facts.sizes.resolve(selection.place.extent))
        exprs, masks = (
            [substitute(e, {kept[0]: place}) for e in group] for group in (exprs, masks)
        )
        masks.append(facts.trace(substitute(selection.mask, {selection.place: place}), stop))
        entry = place


def is_last_use(facts: Facts, out: ir.Value, count: t.Size) -> bool:
    """Whether `out` alone needs the tensors that were selected on the way to it."""
    nodes = ancestors([out], lambda value: count in counts_in(facts, value))
    cone = set(nodes)
    places: set[ir.Node | None] = set()
    for node in nodes:
        sources = {
            value.producer() for value in node.inputs if value and not facts.is_static(value)
        }
        if node.op_type == "NonZero" or sources <= places:
            places.add(node)  # the list of places may serve other tensors too
        elif any(
            value is not out
            and (value.is_graph_output() or not cone.issuperset(facts.consumers(value)))
            for value in node.outputs
        ):
            return False
    return True
