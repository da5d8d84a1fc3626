"""ONNX's Attention operator, written out as the other exports have it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from companionforge_rewrite import Stage, near_miss, rule
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis.algebra import quotient

from .primitives import node_of, optional_inputs

_PLAIN = {"is_causal": 0, "softcap": 0, "left_window_size": -1, "right_window_size": -1}
_UNDERSTOOD = {"scale", "q_num_heads", "kv_num_heads", "qk_matmul_output_mode", "softmax_precision"}


def _attention(op: Any, q: Any, k: Any, v: Any) -> Any:
    return op.Attention(q, k, v, _allow_other_inputs=True, _outputs=["out"])


@rule("canonical.attention", Stage.CANONICALISE, _attention)
def attention(op: Any, out: ir.Value, q: ir.Value, k: ir.Value, v: ir.Value) -> Any:
    """Attention(q, k, v, mask) = Softmax(scale * q @ k.T + mask) @ v"""
    node, glue = node_of(out), Glue(Facts.of(out), q, k)
    mask = optional_inputs(node, 4)[3]
    if (
        any(node.inputs[4:])
        or node.attributes.get_float("scale") == 0  # which onnxruntime takes as the default
        or q.dtype is None
        or any(x.shape is None for x in (q, k, v, mask or q))
    ):
        return None
    for name, attribute in node.attributes.items():
        if name not in _UNDERSTOOD and attribute.value != _PLAIN.get(name):
            return None

    def by_head(x: ir.Value, count: str) -> ir.Value:
        if len(glue.shape(x)) == 4:
            return x
        (batch, rows, width), heads = glue.shape(x), node.attributes.get_int(count, 1)
        split = glue.reshape(x, (batch, rows, heads, quotient(width, heads)))
        return glue.node("Transpose", split, perm=(0, 2, 1, 3))

    def number(value: float) -> ir.Value:
        return glue.constant(ir.tensor(np.array(value, q.dtype.numpy())))  # type: ignore[union-attr]

    query, key, value = (
        by_head(q, "q_num_heads"),
        by_head(k, "kv_num_heads"),
        by_head(v, "kv_num_heads"),
    )
    (batch, heads, rows, channels), (_, shared, keys, _) = glue.shape(query), glue.shape(key)
    if not (isinstance(heads, int) and isinstance(shared, int) and isinstance(channels, int)):
        return None
    length = glue.shape(mask)[-1] if mask and glue.shape(mask) else keys
    if length != keys:
        glue.facts.sizes.presumed.append((length, keys))
        raise near_miss(
            "the mask may be shorter than the keys, and Attention then pads it",
            "Give the mask an entry for each key, and the axes that hold the rows one name.",
            node,
        )
    if shared != heads:
        owners = glue.integers([head * shared // heads for head in range(heads)])
        key, value = (glue.node("Gather", x, owners, axis=1) for x in (key, value))
    if mask and mask.dtype == ir.DataType.BOOL:
        mask = glue.node("Where", mask, number(0), number(-math.inf))
    scale = number(node.attributes.get_float("scale", channels**-0.5))
    scores = glue.node("MatMul", query, glue.node("Transpose", key, perm=(0, 1, 3, 2)))
    scores = glue.node("Mul", scores, scale)
    scores = glue.node("Add", scores, mask) if mask else scores
    weights = glue.node("Softmax", scores, axis=-1)
    if mask:  # a query that may attend to nothing gives zeros
        weights = glue.node("Where", glue.node("IsNaN", weights), number(0), weights)
    result = glue.node("MatMul", weights, value)
    if len(glue.shape(q)) == 4:
        return result
    merged = glue.node("Transpose", result, perm=(0, 2, 1, 3))
    return glue.reshape(merged, (batch, rows, heads * glue.shape(value)[3]))


RULES = [attention]
