"""The operators of its own that onnxruntime leaves in a model that it has optimised and saved."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from companionforge_rewrite import Stage, any_node, rule
from companionforge_rewrite.analysis import Facts, Glue

from .primitives import node_of, optional_inputs

_DOMAIN = "com.microsoft"
_ACTIVATIONS = ("Elu", "HardSigmoid", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Tanh")


def _times(op: Any, x: Any, factor: float, like: ir.Value) -> Any:
    assert like.dtype is not None
    scale = ir.tensor(np.array(factor, like.dtype.numpy()))
    return x if factor == 1 else op.Mul(x, Glue(Facts.of(like)).constant(scale))


@rule("canonical.fused_gemm", Stage.CANONICALISE, any_node("FusedGemm", _DOMAIN))
def fused_gemm(op: Any, out: ir.Value) -> Any:
    """FusedGemm(a, b, c) = activation(Gemm(a, b, c))"""
    node = node_of(out)
    own = {name: attribute.value for name, attribute in node.attributes.items()}
    if (activation := own.pop("activation", None)) not in _ACTIVATIONS:
        return None
    names = [name for name in own if name.startswith("activation_")]
    settings = {name.removeprefix("activation_"): own.pop(name) for name in names}
    return getattr(op, activation)(op.Gemm(*node.inputs, **own), **settings)


@rule("canonical.fused_matmul", Stage.CANONICALISE, any_node("FusedMatMul", _DOMAIN))
def fused_matmul(op: Any, out: ir.Value) -> Any:
    """FusedMatMul(a, b) = alpha * a @ b, where the axes of each may be moved first"""
    node, operands = node_of(out), []
    for x, side in zip(optional_inputs(node, 2), "AB", strict=True):
        axes = list(range(len(Facts.of(out).shape(x) or ())))
        if len(axes) < 2 or x.dtype is None:
            return None
        if node.attributes.get_int(f"transBatch{side}"):
            axes.insert(-1, axes.pop(0))
        if node.attributes.get_int(f"trans{side}"):
            axes.append(axes.pop(-2))
        operands.append(x if axes == sorted(axes) else op.Transpose(x, perm=axes))
    return _times(op, op.MatMul(*operands), node.attributes.get_float("alpha", 1.0), x)


@rule("canonical.quick_gelu", Stage.CANONICALISE, any_node("QuickGelu", _DOMAIN))
def quick_gelu(op: Any, out: ir.Value) -> Any:
    """QuickGelu(x) = x * Sigmoid(alpha * x)"""
    node = node_of(out)
    (x,), alpha = optional_inputs(node, 1), node.attributes.get_float("alpha", 1.702)
    return None if x.dtype is None else op.Mul(x, op.Sigmoid(_times(op, x, alpha, x)))


def _gelu(op: Any, out: ir.Value) -> Any:
    """Gelu(x, bias) = y * (1 + Erf(y / sqrt(2))) / 2, for y = x + bias"""
    x, bias = optional_inputs(node_of(out), 2)
    if x.dtype is None:
        return None
    y = x if bias is None else op.Add(x, bias)
    return _times(op, op.Add(y, op.Mul(y, op.Erf(_times(op, y, 0.5**0.5, x)))), 0.5, x)


gelu = rule("canonical.gelu", Stage.CANONICALISE, any_node("Gelu", _DOMAIN))(_gelu)
bias_gelu = rule("canonical.bias_gelu", Stage.CANONICALISE, any_node("BiasGelu", _DOMAIN))(_gelu)

RULES = [fused_gemm, fused_matmul, quick_gelu, gelu, bias_gelu]
