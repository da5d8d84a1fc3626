"""Operators that read through indices, or list where a mask holds."""

from __future__ import annotations

import onnx_ir as ir

from companionforge_rewrite.analysis.algebra import (
    kept,
    position,
    quotient,
    remainder,
    unflatten,
    variable,
)
from companionforge_rewrite.analysis.logic import is_zero, not_, piecewise
from companionforge_rewrite.analysis.operators.elementwise import is_exact
from companionforge_rewrite.analysis.operators.site import Site, Tensor, UnknownError, describes
from companionforge_rewrite.analysis.terms import Expr, Index, Selection, Var, product, variables
from companionforge_rewrite.limits import MAX_MASKS_IN_A_ROW

INT64 = ir.DataType.INT64


@describes("Gather")
def _gather(site: Site) -> Tensor:
    x, indices = site[0], site[1]
    axis = x.axis(site.attribute("axis", 0))
    end = axis + indices.rank
    return Tensor(
        x.dtype,
        (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]),
        lambda i: x[(*i[:axis], position(indices[i[axis:end]], x.shape[axis]), *i[end:])],
    )


@describes("GatherElements")
def _gather_elements(site: Site) -> Tensor:
    x, indices = site[0], site[1]
    axis = x.axis(site.attribute("axis", 0))
    return Tensor(
        x.dtype,
        indices.shape,
        lambda i: x[(*i[:axis], position(indices[i], x.shape[axis]), *i[axis + 1 :])],
    )


@describes("GatherND")
def _gather_nd(site: Site) -> Tensor:
    x, indices, batch = site[0], site[1], site.attribute("batch_dims", 0)
    *leading, depth = indices.shape
    if not isinstance(depth, int):
        raise UnknownError

    def element(index: Index) -> Expr:
        outer, inner = index[: len(leading)], index[len(leading) :]
        digits = [position(indices[(*outer, d)], x.shape[batch + d]) for d in range(depth)]
        return x[(*index[:batch], *digits, *inner)]

    return Tensor(x.dtype, (*leading, *x.shape[batch + depth :]), element)


@describes("NonZero")
def _non_zero(site: Site) -> Tensor:
    x, facts = site[0], site.facts
    if not is_exact(x.dtype) or facts.is_static(x.value) or x.rank == 0 or 0 in x.shape:
        raise UnknownError
    if facts.masks_behind(x.value) >= MAX_MASKS_IN_A_ROW:
        return Tensor(INT64, (x.rank, facts.sizes.counted(site.node, site.node.graph, least=0)))

    def mask_at(index: Index) -> Expr:
        return not_(is_zero(x[index]))

    # A mask that was expanded over trailing axes selects whole rows.
    axes = tuple(variable(f"axis{axis}", size) for axis, size in enumerate(x.shape))
    used = variables(facts.trace(mask_at(axes)))
    rank = max((axis + 1 for axis, var in enumerate(axes) if var in used), default=x.rank)
    width, place = product(x.shape[rank:]), Var("place", product(x.shape[:rank]))
    mask = mask_at((*unflatten(place, x.shape[:rank]), *[0] * (x.rank - rank)))
    keep, graph = facts.trace(mask), site.node.graph
    count = facts.sizes.counted((place, keep, graph), graph, least=0)
    selection = Selection(place, keep, graph, mask, count)

    def element(index: Index) -> Expr | None:
        flat = kept(selection, quotient(index[1], width)) * width + remainder(index[1], width)
        return piecewise(index[0], range(x.rank), unflatten(flat, x.shape).__getitem__)

    return Tensor(INT64, (x.rank, count * width), element)


@describes("SequenceAt")
def _sequence_at(site: Site) -> Tensor:
    """One row of a tensor that was split into its rows, as the exports of loops have it."""
    sequence, facts = site.node.inputs[0], site.facts
    split = sequence.producer() if sequence else None
    if split is None or split.op_type != "SplitToSequence" or split.attributes.get_int("axis"):
        raise UnknownError
    rows = Site(split, facts)
    x, lengths, (row,) = rows[0], rows[1], site.items(1)
    if facts.settle(lengths[facts.axes(lengths.value) or ()]) != 1:
        raise UnknownError
    return Tensor(x.dtype, (1, *x.shape[1:]), lambda index: x[(row, *index[1:])])
