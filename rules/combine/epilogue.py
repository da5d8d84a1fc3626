"""What follows a convolution goes into it: scales and shifts, a residual, an activation."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from companionforge_rewrite import Stage, rule_per_op
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis.constants import row_peaks

from .nodes import Fused, copied_from, is_only_for, producer, readers

Array = npt.NDArray[Any]

_AFFINE_OPS = ("BatchNormalization", "Add", "Sub", "Mul", "Div")
_ACTIVATIONS = {"Relu": "relu", "LeakyRelu": "leaky_relu", "Sigmoid": "sigmoid", "Swish": "silu"}


def _conv_behind(value: ir.Value | None, *nodes: ir.Node) -> Fused | None:
    """The convolution that makes `value`, if nothing but `nodes` needs that."""
    while value is not None and is_only_for(value, *nodes):
        if (conv := Fused.giving(value, "SparseConv3D")) is not None:
            return conv
        nodes, value = tuple(filter(None, [value.producer()])), copied_from(value)
    return None


def _has(conv: Fused, step: str) -> bool:
    return bool(conv.attributes.get(step, "none") != "none")


class _Affine(NamedTuple):
    """`source * scale + shift`, by channel."""

    source: ir.Value
    scale: Array
    shift: Array


def _by_channel(facts: Facts, value: ir.Value | None, channels: int) -> Array | None:
    array = None if value is None else facts.constant(value)
    if array is None or array.shape not in ((), (1,), (1, 1), (channels,), (1, channels)):
        return None
    return np.broadcast_to(array.astype(np.float64).ravel(), channels)


def _as_affine(node: ir.Node) -> _Affine | None:
    facts = Facts.of(node.outputs[0])
    shape = facts.shape(node.outputs[0]) or ()
    if node.domain or node.op_type not in _AFFINE_OPS or len(shape) != 2:
        return None
    varying = [value for value in node.inputs if value and not facts.is_static(value)]
    if len(varying) != 1 or not isinstance(shape[1], int) or facts.shape(varying[0]) != shape:
        return None
    (source,), is_first = varying, node.inputs[0] is varying[0]
    found = [_by_channel(facts, value, shape[1]) for value in node.inputs if value is not source]
    if len(constants := [array for array in found if array is not None]) < len(found):
        return None
    ones, zeros = np.ones(shape[1]), np.zeros(shape[1])
    match node.op_type, is_first, constants:
        case "Add", _, [shift]:
            return _Affine(source, ones, shift)
        case "Sub", _, [shift]:
            return _Affine(source, ones, -shift) if is_first else _Affine(source, -ones, shift)
        case "Mul", _, [scale]:
            return _Affine(source, scale, zeros)
        case "Div", True, [divisor]:
            return _Affine(source, 1 / divisor, zeros)
        case "BatchNormalization", True, [gain, shift, mean, variance] if _is_inference(node):
            scale = gain / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
            return _Affine(source, scale, shift - mean * scale)
    return None


def _is_inference(batch_norm: ir.Node) -> bool:
    return len(batch_norm.outputs) == 1 and not batch_norm.attributes.get_int("training_mode")


@np.errstate(all="ignore")
def affine(op: Any, out: ir.Value) -> ir.Value | None:
    """BatchNorm, a bias, or any scale and shift by channel goes into a convolution's weights."""
    node = producer(out)
    # A run of them is taken whole, from its end, so that the weights are rounded once.
    later = [reader for reader in readers(out) if reader and is_only_for(out, reader)]
    if (later and _as_affine(later[0])) or (step := _as_affine(node)) is None:
        return None
    scale, shift = step.scale, step.shift
    while (conv := _conv_behind(step.source, node)) is None:
        if not is_only_for(step.source, node) or step.source.producer() is None:
            return None
        if (step := _as_affine(node := producer(step.source))) is None:
            return None
        scale, shift = scale * step.scale, scale * step.shift + shift
    if _has(conv, "activation") or _has(conv, "add_residual") or out.dtype is None:
        return None
    glue = Glue(Facts.of(out))
    if (old_bias := _by_channel(glue.facts, conv.inputs["bias"], len(scale))) is None:
        return None
    bias = (old_bias * scale + shift).astype(out.dtype.numpy())
    weight = _scaled(glue, conv.inputs["weight"], scale)
    if weight is None or not np.isfinite(bias).all():
        return None
    return glue.successor(conv.node, weight=weight, bias=glue.constant(ir.tensor(bias))).outputs[0]


def _scaled(glue: Glue, weight: ir.Value, scale: Array) -> ir.Value | None:
    if (scale == 1).all():
        return weight
    if (tensor := weight.const_value) is None:
        return None
    factors = scale.astype(np.float32).reshape(-1, 1, 1, 1, 1)
    if tensor.dtype == ir.DataType.FLOAT16:  # whose range a usable scale can leave
        peaks = row_peaks(tensor) * abs(factors.ravel())
        limits = np.finfo(np.float16)
        if not ((peaks == 0) | (peaks >= limits.smallest_normal) & (peaks <= limits.max)).all():
            return None
    return glue.scaled_rows(tensor, factors)


def residual(op: Any, out: ir.Value) -> ir.Value | None:
    """A tensor of the same shape that is added to a convolution's output is added by it."""
    node, facts = producer(out), Facts.of(out)
    first, second = node.inputs
    if first is None or second is None or first is second:
        return None
    if (shape := facts.shape(first)) is None or shape != facts.shape(second):
        return None
    for own, other in ((second, first), (first, second)):
        conv = _conv_behind(own, node)
        # The other tensor might be made from a second output.
        if conv and conv.attributes.get("add_residual") == "none" and len(conv.node.outputs) == 1:
            place = "after" if _has(conv, "activation") else "before"
            return Glue(facts).successor(conv.node, residual=other, add_residual=place).outputs[0]
    return None


def activation(op: Any, out: ir.Value) -> ir.Value | None:
    """A ReLU, leaky ReLU, sigmoid or SiLU after a convolution is applied by it."""
    node = producer(out)
    nodes, source, kind = [node], node.inputs[0], _ACTIVATIONS.get(node.op_type, "silu")
    if node.op_type == "Swish" and node.attributes.get_float("alpha", 1) != 1:
        return None
    if node.op_type == "Mul":
        for source, gate in (node.inputs, node.inputs[::-1]):
            sigmoid = gate.producer() if gate and is_only_for(gate, node) else None
            if (
                sigmoid
                and sigmoid.op_identifier()[:2] == ("", "Sigmoid")
                and sigmoid.inputs[0] is source
            ):
                nodes.append(sigmoid)
                break
        else:
            return None
    conv = _conv_behind(source, *nodes)
    if conv is None or _has(conv, "activation") or conv.attributes.get("add_residual") == "after":
        return None
    slope = node.attributes.get_float("alpha") if kind == "leaky_relu" else None
    return Glue(Facts.of(out)).successor(conv.node, activation=kind, slope=slope).outputs[0]


RULES = [
    *rule_per_op("combine.affine", Stage.COMBINE, _AFFINE_OPS, affine),
    *rule_per_op("combine.residual", Stage.COMBINE, ["Add"], residual),
    *rule_per_op("combine.activation", Stage.COMBINE, [*_ACTIVATIONS, "Mul"], activation),
]
