"""GroupedAttention, the internal op that every spelling is lifted to."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError, near_miss
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import constant_part, extents, flatten
from companionforge_rewrite.analysis.glue import natural_dtype
from companionforge_rewrite.analysis.operators.sorts import ranked_by
from companionforge_rewrite.analysis.terms import Expr, Index
from companionforge_rewrite.registry import FLOATS

from .reading import Attention
from .scores import Mask

# Ordinary scores could overcome a weaker mask, which the kernel would have to refuse.
WEAKEST_MASK = -1000.0


@dataclass(frozen=True)
class Groups:
    """The meaning of a GroupedAttention node: rows attend to those with the same `keys`."""

    row: t.Var
    keys: Index
    scale: float
    mask: Mask
    slot: Expr | None  # the row's place in its window, if the original needs those to differ
    max_window: int | None


def grouped_attention(
    facts: Facts,
    attention: Attention,
    keys: Index,
    slot: Expr | None = None,
    max_window: int | None = None,
) -> t.Load:
    """An element of the new node that equals `attention.out`."""
    row, heads, scores = attention.row, attention.heads, attention.scores
    keys = tuple(digit for key in keys for digit in _unranked(facts, key))
    if t.find(t.Unsorted, *keys):
        raise MatchFailureError("the windows are numbered only in sorted order", attention.softmax)
    mask = _weakest(scores.masks, attention.softmax)
    if not isinstance(_count([*heads, *attention.channels, scores.channel]), int):
        raise near_miss(
            "the heads or channels are counted at run time",
            "Export with only the number of rows dynamic.",
            attention.softmax,
        )
    operands = (attention.out, scores.query, scores.key, attention.value)
    dtypes = {natural_dtype(x) for x in operands if isinstance(x, t.Load | t.Apply)}
    if not dtypes <= set(FLOATS):
        raise near_miss(
            "no fused op takes the features' dtype",
            "Use float32, float16 or bfloat16.",
            attention.softmax,
        )
    dtype = next(iter(dtypes)) if len(dtypes) == 1 else None
    glue = Glue(facts)

    def by_head(element: Expr, rows: t.Var, channels: Sequence[Expr]) -> ir.Value:
        tensor = glue.tensor(element, (rows, *heads, *channels), dtype or ir.DataType.FLOAT)
        return glue.reshape(tensor, (rows.extent, _count(heads), _count(channels)))

    query = by_head(scores.query, row, [scores.channel])
    key = by_head(scores.key, attention.other, [scores.channel])
    value = by_head(attention.value, attention.other, attention.channels)
    result = glue.idiom(
        "GroupedAttention",
        [query, key, value],
        glue.shape(value),
        Groups(row, keys, scores.scale, mask, slot, max_window),
        reads=(*keys, slot or 0),
    )
    return t.Load(
        result, (row, *(flatten(axes, extents(axes)) for axes in (heads, attention.channels)))
    )


def _unranked(facts: Facts, key: Expr) -> Index:
    """A window's rank among the windows tells them apart no better than its key, which is free."""
    rank = facts.trace(key)
    return ranked_by(facts, rank - constant_part(rank)) or (key,)


def _count(axes: Sequence[Expr]) -> Expr:
    return t.product(extents(axes))


def _weakest(masks: Sequence[Mask], softmax: ir.Value) -> Mask:
    weakest = max(masks, key=lambda mask: math.inf if math.isnan(mask.value) else mask.value)
    if not weakest.value <= WEAKEST_MASK:
        raise near_miss(
            f"a mask of {weakest.value:g} lets other windows leak in", "Mask with -inf.", softmax
        )
    if len({mask.mode for mask in masks if math.isfinite(mask.value)}) > 1:
        raise near_miss(
            "finite masks are both added and written over the scores", "Mask with -inf.", softmax
        )
    return weakest
