"""Attention in plain operators. onnxruntime's own Attention refuses a mask that is broadcast."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from companionforge_rewrite.pytorch.translations.layout import repeat_each
from companionforge_rewrite.pytorch.translations.operands import (
    BOOL,
    FLOAT,
    cast,
    dtype_of,
    exact,
    length_of,
    number,
    op,
    shape_of,
)


def attention(
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    attn_mask: ir.Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The exporter's own fails on no rows, and lets a query with no key attend to all."""
    if dropout_p:
        raise NotImplementedError("attention with dropout is random")
    dtype, rank = dtype_of(query), len(shape_of(key))
    channels = shape_of(key)[-1]
    if scale is None and isinstance(channels, int):
        scale = channels**-0.5
    factor = (
        op.Reciprocal(op.Sqrt(cast(length_of(key, -1), FLOAT))) if scale is None else exact(scale)
    )
    if enable_gqa:
        key, value = (
            repeat_each(x, op.Div(length_of(query, -3), length_of(x, -3)), -3) for x in (key, value)
        )
    scaled = op.Mul(query, cast(factor, dtype))
    scores = op.MatMul(scaled, op.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2]))
    hidden = number(-math.inf, dtype)
    if is_causal:
        rows, columns = (op.Range(0, length_of(scores, axis), 1) for axis in (-2, -1))
        scores = op.Where(op.GreaterOrEqual(op.Unsqueeze(rows, [1]), columns), scores, hidden)
    if attn_mask is None:
        return op.MatMul(op.Softmax(scores, axis=-1), value)
    if attn_mask.dtype == BOOL:
        scores = op.Where(attn_mask, scores, hidden)
    else:
        scores = op.Add(scores, cast(attn_mask, dtype))
    weights = op.Softmax(scores, axis=-1)
    return op.MatMul(op.Where(op.IsNaN(weights), number(0.0, dtype), weights), value)
