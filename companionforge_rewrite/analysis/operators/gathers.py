"""Operators that read through indices, or list where a mask holds."""

from __future__ import annotations

import onnx_ir as ir

from companionforge_rewrite.analysis.algebra import (
    kept,
    quotient,
    remainder,
    unflatten,
)
from companionforge_rewrite.analysis.logic import piecewise
from companionforge_rewrite.analysis.operators.elementwise import is_exact
from companionforge_rewrite.analysis.operators.site import Site, Tensor, UnknownError, describes
from companionforge_rewrite.analysis.selections import selection_of
from companionforge_rewrite.analysis.terms import Expr, Index

INT64 = ir.DataType.INT64


@describes("Gather")
def _gather(site: Site) -> Tensor:
    x, indices = site[0], site[1]
    axis = x.axis(site.attribute("axis", 0))
    end = axis + indices.rank
    return Tensor(
        x.dtype,
        (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]),
        lambda i: x[(*i[:axis], x.position(indices[i[axis:end]], axis), *i[end:])],
    )


@describes("GatherElements")
def _gather_elements(site: Site) -> Tensor:
    x, indices = site[0], site[1]
    axis = x.axis(site.attribute("axis", 0))
    return Tensor(
        x.dtype,
        indices.shape,
        lambda i: x[(*i[:axis], x.position(indices[i], axis), *i[axis + 1 :])],
    )


@describes("GatherND")
def _gather_nd(site: Site) -> Tensor:
    x, indices, batch = site[0], site[1], site.attribute("batch_dims", 0)
    *leading, depth = indices.shape
    if not isinstance(depth, int):
        raise UnknownError

    def element(index: Index) -> Expr:
        outer, inner = index[: len(leading)], index[len(leading) :]
        digits = [x.position(indices[(*outer, d)], batch + d) for d in range(depth)]
        return x[(*index[:batch], *digits, *inner)]

    return Tensor(x.dtype, (*leading, *x.shape[batch + depth :]), element)


@describes("NonZero")
def _non_zero(site: Site) -> Tensor:
    x, facts = site[0], site.facts
    if x.rank == 0:
        return site.disputed(INT64, 2)
    if not is_exact(x.dtype) or facts.is_static(x.value) or 0 in x.shape:
        raise UnknownError
    if (found := selection_of(facts, x.value, site.node.graph)) is None:
        return Tensor(INT64, (x.rank, facts.sizes.counted(site.node, site.node.graph)))
    selection, width = found

    def element(index: Index) -> Expr | None:
        flat = kept(selection, quotient(index[1], width)) * width + remainder(index[1], width)
        return piecewise(index[0], range(x.rank), unflatten(flat, x.shape).__getitem__)

    return Tensor(INT64, (x.rank, selection.count * width), element)


@describes("SequenceAt")
def _sequence_at(site: Site) -> Tensor:
    """One slice of a tensor that was split into its slices, as the exports of loops have it."""
    sequence, facts = site.node.inputs[0], site.facts
    node = sequence.producer() if sequence else None
    if node is None or node.op_identifier() != ("", "SplitToSequence", ""):
        raise UnknownError
    split, (place,) = Site(node, facts), site.items(1)
    x, kept_axes = split[0], int(split.attribute("keepdims", 1) != 0)
    axis = x.axis(split.attribute("axis", 0))
    # Only onnxruntime heeds `keepdims` where lengths are given.
    if split.has(1) and not (
        kept_axes and facts.settle(split[1][facts.axes(split[1].value) or ()]) == 1
    ):
        raise UnknownError
    return Tensor(
        x.dtype,
        (*x.shape[:axis], *[1] * kept_axes, *x.shape[axis + 1 :]),
        lambda i: x[(*i[:axis], x.position(place, axis), *i[axis + kept_axes :])],
    )
