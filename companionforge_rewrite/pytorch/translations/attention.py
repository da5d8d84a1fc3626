"""Attention in plain operators. onnxruntime's own Attention refuses a mask that is broadcast."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir
from onnxscript.function_libs.torch_lib.ops import nn

from companionforge_rewrite.pytorch.translations.operands import BOOL, number, op, shape_of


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
    """The exporter's mask is finite, so a query with no key would attend to all, not give zeros."""
    *leading, _, channels = shape_of(key)
    is_plain = isinstance(channels, int) and not (dropout_p or is_causal or enable_gqa)
    if attn_mask is None or attn_mask.dtype != BOOL or not is_plain:
        translate: Any = nn.aten_scaled_dot_product_attention
        return translate(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)

    dtype = query.dtype
    scaled = op.Mul(query, number(channels**-0.5 if scale is None else scale, dtype))  # type: ignore[operator]
    rank = len(leading)
    scores = op.MatMul(scaled, op.Transpose(key, perm=[*range(rank), rank + 1, rank]))
    weights = op.Softmax(op.Where(attn_mask, scores, number(-math.inf, dtype)), axis=-1)
    return op.MatMul(op.Where(op.IsNaN(weights), number(0.0, dtype), weights), value)
