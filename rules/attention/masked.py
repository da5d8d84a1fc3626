"""Lifting: attention over all rows, under a mask that compares their keys, is window attention."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from companionforge_rewrite import Stage, near_miss, rule_per_op
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis.logic import all_
from companionforge_rewrite.analysis.pairs import equalities
from companionforge_rewrite.analysis.terms import Index, variables
from companionforge_rewrite.analysis.transform import substitute

from .grouped import grouped_attention
from .reading import Attention, read_attention


def compared_keys(facts: Facts, attention: Attention) -> Index:
    """The keys of a row that the masks require the other row to share."""
    row, other, softmax = attention.row, attention.other, attention.softmax
    pairs = equalities(all_(mask.keep for mask in attention.scores.masks), other)
    if not pairs:
        raise near_miss(
            "the mask is more than a test for equal integer keys",
            "Make the mask `key[:, None] == key[None]` on integers, with no other condition.",
            softmax,
        )
    for key, query in pairs:
        own = substitute(key, {other: row})
        if variables(query) != {row} or (own != query and facts.trace(own) != facts.trace(query)):
            raise near_miss(
                "the mask compares different keys of the two rows",
                "Compare the same key on both sides.",
                softmax,
            )
    if row.extent != other.extent:
        raise near_miss(
            "queries and keys are not known to be equally many",
            "Give the axes that hold the rows one name.",
            softmax,
        )
    return tuple(query for _, query in pairs)


def masked(op: Any, out: ir.Value) -> ir.Value | None:
    """Softmax(q @ k.T where key[i] == key[j]) @ v becomes GroupedAttention(q, k, v)."""
    facts = Facts.of(out)
    attention = read_attention(facts, out)
    # A mask on the keys alone is padding, as in any text model.
    if attention is None or attention.row not in variables(
        *(m.keep for m in attention.scores.masks)
    ):
        return None
    result = grouped_attention(facts, attention, compared_keys(facts, attention))
    return Glue(facts).like(out, result, attention.out.index)


RULES = rule_per_op("attention.masked", Stage.LIFT, ("MatMul", "Einsum"), masked)
