"""Lifting: attention over all rows, under a mask that compares their keys, is window attention.

out[i, h, e] = sum over j of softmax over j (scores[i, j, h] if key[i] == key[j]) * value[j, h, e]
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError, Stage, StagedRule, any_node
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import flatten
from companionforge_rewrite.analysis.glue import extents
from companionforge_rewrite.analysis.logic import all_
from companionforge_rewrite.analysis.pairs import equalities, expand_pairwise
from companionforge_rewrite.analysis.terms import Expr, Index, variables
from companionforge_rewrite.analysis.transform import substitute
from companionforge_rewrite.analysis.views import behind_views, unfold
from companionforge_rewrite.registry import FLOATS

from .scores import Mask, read_scores, unscaled

# Ordinary scores could overcome a weaker mask, which the kernel would have to refuse.
WEAKEST_MASK = -1000.0


@dataclass(frozen=True)
class Groups:
    """The meaning of a GroupedAttention node: rows attend to those with the same `keys`."""

    row: t.Var
    keys: Index
    scale: float
    mask_value: float
    mask_mode: Literal["add", "fill"]


def _softmax_behind(facts: Facts, element: Expr) -> t.Load | None:
    """The softmax that an element is a copy of, past casts and the exporters' guard against NaN."""
    while isinstance(element := behind_views(facts, element), t.Load):
        node = element.value.producer()
        if node is not None and node.op_identifier() == ("", "Softmax", ""):
            return element
        match unfold(facts, element):
            case t.Apply("Cast", dtype, (inner,)) if dtype in FLOATS:
                element = inner
            # A row always attends to itself, so finite scores give no NaN.
            case t.Select(t.Load() as test, 0, inner) if _is_nan_test(facts, test, inner):
                element = inner
            case _:
                break
    return None


def _is_nan_test(facts: Facts, test: t.Load, element: Expr) -> bool:
    node = test.value.producer()
    if node is None or node.op_identifier() != ("", "IsNaN", "") or node.inputs[0] is None:
        return False
    return behind_views(facts, t.Load(node.inputs[0], test.index)) == behind_views(facts, element)


def _keys(
    facts: Facts, masks: Sequence[Mask], row: t.Var, other: t.Var, softmax: ir.Value
) -> Index:
    """The keys of `row` that the masks compare with those of `other`."""
    pairs = equalities(all_(mask.keep for mask in masks), other)
    if not pairs:
        raise MatchFailureError("the mask is more than a test for equal integer keys", softmax)
    for key, query in pairs:
        own = substitute(key, {other: row})
        if own != query and facts.trace(own) != facts.trace(query):
            raise MatchFailureError("the mask compares different keys of the two rows", softmax)
    return tuple(query for _, query in pairs)


def _weakest(masks: Sequence[Mask], softmax: ir.Value) -> Mask:
    weakest = max(masks, key=lambda mask: math.inf if math.isnan(mask.value) else mask.value)
    if not weakest.value <= WEAKEST_MASK:
        raise MatchFailureError(
            f"a mask of {weakest.value:g} lets other windows leak in: use -inf", softmax
        )
    if len({mask.mode for mask in masks if math.isfinite(mask.value)}) > 1:
        raise MatchFailureError("finite masks are both added and written over the scores", softmax)
    return weakest


def masked(op: Any, out: ir.Value) -> ir.Value | None:
    """Softmax(q @ k.T under a same-key mask) @ v becomes GroupedAttention(q, k, v)."""
    facts = Facts.of(out)
    axes = facts.axes(out)
    match None if axes is None else unfold(facts, t.Load(out, axes)):
        case t.Sum(other, t.Apply("Mul", _, factors)):
            for weights, value in (factors, factors[::-1]):
                if (softmax := _softmax_behind(facts, weights)) is not None:
                    return _lift(facts, t.Load(out, axes), other, softmax, value)  # type: ignore[arg-type]
    return None


def _lift(
    facts: Facts, root: t.Load, other: t.Var, softmax: t.Load, value: Expr
) -> ir.Value | None:
    node, source = softmax.value.producer(), softmax.value
    assert node is not None
    assert node.inputs[0] is not None
    axes = [axis for axis in root.index if isinstance(axis, t.Var)]
    heads = [axis for axis in axes if axis in softmax.variables and axis in variables(value)]
    rows = [axis for axis in axes if axis not in variables(value)]
    channels = [axis for axis in axes if axis not in softmax.variables]
    if len(rows) != 1 or len(rows + heads + channels) != len(axes):
        return None
    (row,) = rows
    logits = expand_pairwise(facts, t.Load(node.inputs[0], softmax.index), row, other)
    if not any(
        {row, other} <= choice.condition.variables
        for choice in t.find(t.Select, logits)
        if t.reads_data(choice.condition)
    ):  # type: ignore[union-attr]
        return None  # no mask relates the two rows: this is dense attention
    axis = node.attributes.get_int("axis", -1) % len(softmax.index)
    if softmax.index[axis] != other or (facts.shape(source) or ())[axis] != other.extent:
        raise MatchFailureError("the softmax does not run over all the keys of a query", source)
    scores = read_scores(logits, source)
    keys, mask = _keys(facts, scores.masks, row, other, source), _weakest(scores.masks, source)
    query, key = sorted(
        (scores.first, scores.second), key=lambda factor: other in variables(factor)
    )
    (query, query_scale), (key, key_scale) = unscaled(facts, query), unscaled(facts, key)
    inner = {*heads, scores.channel}
    is_plain = variables(query) <= {row, *inner} and variables(key) <= {other, *inner}
    if (
        not is_plain
        or variables(*keys) != {row}
        or other in variables(*softmax.index[:axis], *softmax.index[axis + 1 :])
    ):
        raise MatchFailureError(
            "the scores or the mask vary along more than rows and heads", source
        )
    if row.extent != other.extent:
        raise MatchFailureError("the queries and the keys are not known to be equally many", source)
    if not isinstance(t.product(extents([*heads, *channels, scores.channel])), int):
        raise MatchFailureError("the heads or channels are counted only at run time", source)

    operands = (query, key, behind_views(facts, value))
    dtypes = {root.value.dtype, *(x.value.dtype for x in operands if isinstance(x, t.Load))}
    if not dtypes <= set(FLOATS):
        raise MatchFailureError("the features are of a dtype that no fused op takes", source)
    dtype = dtypes.pop() if len(dtypes) == 1 else ir.DataType.FLOAT
    glue = Glue(facts)

    def by_head(element: Expr, rows: t.Var, channels: Sequence[Expr]) -> ir.Value:
        tensor = glue.tensor(element, (rows, *heads, *channels), dtype)  # type: ignore[arg-type]
        return glue.reshape(
            tensor, (rows.extent, *(t.product(extents(g)) for g in (heads, channels)))
        )

    value_tensor = by_head(operands[2], other, channels)
    result = glue.idiom(
        "GroupedAttention",
        [
            by_head(query, row, [scores.channel]),
            by_head(key, other, [scores.channel]),
            value_tensor,
            *dict.fromkeys(
                element.value for element in t.find(t.Load, *keys) if element.reads_data
            ),
        ],
        glue.shape(value_tensor),
        Groups(row, keys, scores.scale * query_scale * key_scale, mask.value, mask.mode),
    )
    index = (row, *(flatten(group, extents(group)) for group in (heads, channels)))
    return glue.tensor(t.Load(result, index), root.index, root.value.dtype)  # type: ignore[arg-type]


RULES = [
    StagedRule(f"attention.masked.{op.lower()}", Stage.LIFT, any_node(op), masked)
    for op in ("MatMul", "Einsum")
]
