"""Normalising over all the rows, where onnxruntime's own operators drift."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from onnxscript.function_libs.torch_lib.ops import core

from companionforge_rewrite.pytorch.translations.operands import (
    DOUBLE,
    along,
    as_asked,
    axes_of,
    cast,
    count_of,
    dtype_of,
    length_of,
    number,
    op,
    reshaped,
    shape_of,
    typed,
)
from companionforge_rewrite.pytorch.translations.reductions import MAX_SHORT, average

Parameter = ir.Value | None


def _standardised(x: ir.Value, axes: Sequence[int], eps: float) -> Any:
    wide = cast(x, DOUBLE)
    centred = op.Sub(wide, average(wide, wide, axes))
    spread = op.Sqrt(op.Add(average(op.Mul(centred, centred), wide, axes), number(eps, DOUBLE)))
    return op.Cast(op.Div(centred, spread), to=x.dtype)


def _by_channel(x: Any, like: ir.Value, weight: Parameter, bias: Parameter) -> Any:
    for operation, given in ((op.Mul, weight), (op.Add, bias)):
        if given is not None:
            x = operation(x, along(cast(given, dtype_of(like)), 1, len(shape_of(like))))
    return x


def group_norm(
    input: ir.Value,
    num_groups: int,
    weight: Parameter = None,
    bias: Parameter = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    batch, *others = axes_of(input, None)
    width = op.Div(length_of(input, *others), num_groups)
    groups = reshaped(input, [length_of(input, batch), num_groups, width])
    result = _standardised(typed(groups, input.dtype, [None] * 3), [2], eps)
    return _by_channel(reshaped(result, op.Shape(input)), input, weight, bias)


def instance_norm(
    input: ir.Value,
    weight: Parameter,
    bias: Parameter,
    running_mean: Parameter,
    running_var: Parameter,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    if use_input_stats:
        return _by_channel(_standardised(input, axes_of(input, None)[2:], eps), input, weight, bias)
    assert running_mean is not None
    assert running_var is not None
    scale = op.Reciprocal(op.Sqrt(op.Add(running_var, number(eps, running_var.dtype))))
    centred = _by_channel(input, input, None, typed(op.Neg(running_mean), running_mean.dtype))
    result = _by_channel(centred, input, typed(scale, running_var.dtype), None)
    return _by_channel(result, input, weight, bias)


def batch_norm(
    input: ir.Value, weight: Parameter, bias: Parameter, training: bool, momentum: float, eps: float
) -> Any:
    """Without running statistics. Its other results serve only the backward pass."""
    axes = [axis for axis in axes_of(input, None) if axis != 1]
    result = _by_channel(_standardised(input, axes, eps), input, weight, bias)
    return result, *(
        op.Expand(number(math.nan, input.dtype), op.Shape(input, start=1, end=2)) for _ in range(2)
    )


def softmax(op_type: str, self: ir.Value, dim: int, dtype: int = -1) -> Any:
    """Attention has a second axis that varies, and keeps the form that fusion reads."""
    x, axes = as_asked(self, dtype), axes_of(self, dim)
    if not axes:
        return op.Squeeze(getattr(op, op_type)(op.Unsqueeze(x, [0])))
    others = [axis for axis in axes_of(x, None) if axis not in axes]
    if count_of(x, axes) < math.inf or count_of(x, others) == math.inf:
        return getattr(op, op_type)(x, axis=dim)
    return op.Cast(getattr(op, op_type)(cast(x, DOUBLE), axis=dim), to=x.dtype)


def layer_norm(
    input: ir.Value,
    normalized_shape: Sequence[Any],
    weight: Parameter = None,
    bias: Parameter = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    axes = axes_of(input, None)[-len(normalized_shape) :]
    if count_of(input, axes) <= MAX_SHORT:
        return core.aten_layer_norm(input, normalized_shape, weight, bias, eps)
    result = _standardised(input, axes, eps)
    result = result if weight is None else op.Mul(result, weight)
    return result if bias is None else op.Add(result, bias)
