"""The places at which a mask holds, and their number."""

from __future__ import annotations

from typing import TYPE_CHECKING

import onnx_ir as ir

from companionforge_rewrite.analysis.algebra import unflatten, variable
from companionforge_rewrite.analysis.logic import is_condition, is_zero, not_
from companionforge_rewrite.analysis.terms import (
    Expr,
    Index,
    Load,
    Selection,
    Var,
    product,
    variables,
)
from companionforge_rewrite.analysis.transform import load
from companionforge_rewrite.limits import MAX_MASKS_IN_A_ROW

if TYPE_CHECKING:
    from companionforge_rewrite.analysis.facts import Facts


def selection_of(
    facts: Facts, mask: ir.Value, graph: ir.Graph | None
) -> tuple[Selection, Expr] | None:
    """Where an integer tensor is not zero, and how many elements each such place stands for."""
    if facts.masks_behind(mask) >= MAX_MASKS_IN_A_ROW:
        return None
    shape = facts.shape(mask) or ()

    def holds(index: Index) -> Expr:
        return not_(is_zero(load(mask, index)))

    # A mask that was expanded over trailing axes selects whole rows.
    axes = tuple(variable(f"axis{axis}", size) for axis, size in enumerate(shape))
    used = variables(facts.trace(holds(axes)))
    rank = max((axis + 1 for axis, var in enumerate(axes) if var in used), default=len(shape))
    place = Var("place", product(shape[:rank]))
    at_place = holds((*unflatten(place, shape[:rank]), *[0] * (len(shape) - rank)))
    keep = facts.trace(at_place)
    count = facts.sizes.counted((place, keep, graph), graph)
    facts.sizes.kept_of[count] = place.extent
    return Selection(place, keep, graph, at_place, count), product(shape[rank:])


def count_summed_by(facts: Facts, length: Expr) -> Expr | None:
    """If `length` is the sum of a whole mask, the number of places that a NonZero of it lists."""
    node = length.value.producer() if isinstance(length, Load) else None
    if node is None or node.op_identifier() != ("", "ReduceSum", "") or node.inputs[0] is None:
        return None
    mask, total = node.inputs[0], node.outputs[0]
    axes = facts.axes(mask)
    is_whole = product(facts.shape(total) or ()) == 1 and total.dtype == ir.DataType.INT64
    if not (axes and is_whole and is_condition(facts.trace(Load(mask, axes)))):
        return None
    if 0 in (facts.shape(mask) or ()) or not (found := selection_of(facts, mask, node.graph)):
        return None
    selection, width = found
    if facts.owner(selection.count) is None and width == 1:
        facts.sizes.computed_from[selection.count] = length
    return facts.sizes.resolve(selection.count * width)
