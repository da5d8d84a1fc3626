"""Work on each row by itself is done before rows are copied, when there are fewer."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from companionforge_rewrite import Stage, registry, rule_per_op
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis.facts import Source
from companionforge_rewrite.graphs import ancestors

from .nodes import Fused, is_only_for, producer

_MOST_NODES = 32  # that move at once. A longer run moves in parts
_ARITHMETIC = ("Abs", "Add", "Div", "Max", "Min", "Mul", "Neg", "Pow", "Reciprocal", "Sqrt", "Sub")
_CURVES = ("Elu", "Erf", "Exp", "Gelu", "HardSwish", "Mish", "Sigmoid", "Softplus", "Swish", "Tanh")
_ELEMENTWISE = (*_ARITHMETIC, *_CURVES, "Cast", "Clip", "Identity", "LeakyRelu", "PRelu", "Relu")
_ALONG_A_ROW = ("LayerNormalization", "RMSNormalization", "ReduceMean")
_OPS = (*_ELEMENTWISE, *_ALONG_A_ROW, "Gemm", "MatMul")


def _varying(facts: Facts, node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value and facts.source(value) != Source.CONSTANTS]


def _is_per_row(facts: Facts, node: ir.Node) -> bool:
    if node.domain or node.op_type not in _OPS or len(node.outputs) > 1:
        return False
    varying = _varying(facts, node)
    if any(len(facts.shape(value) or ()) != 2 for value in (*varying, node.outputs[0])):
        return False
    if node.op_type not in _ELEMENTWISE and (len(varying) != 1 or varying[0] is not node.inputs[0]):
        return False
    if node.op_type == "ReduceMean":
        given = node.inputs[1] if len(node.inputs) > 1 else None
        axes = facts.items(given) if given else node.attributes.get_ints("axes")
        return list(axes or ()) in ([1], [-1])
    if node.attributes.get_int("transA") or node.attributes.get_int("axis", 1) not in (1, -1):
        return False
    broadcast = node.inputs[2 if node.op_type in ("Gemm", "MatMul") else 0 :]
    shapes = (facts.shape(value) for value in broadcast if value and value not in varying)
    return all(shape is not None and shape[:-1] in ((), (1,)) for shape in shapes)


def per_row(op: Any, out: ir.Value) -> ir.Value | None:
    """A linear layer, norm or activation moves before the subdivision or upsample that feeds it."""
    facts = Facts.of(out)
    # What per-row work has made of copies so far, and of which.
    origins: dict[ir.Value, ir.Value] = facts.remember("per_row", dict)
    origins.pop(out, None)
    copies = {origins.get(value, value) for value in _varying(facts, producer(out))}
    if len(copies) != 1:
        return None
    copier = Fused.giving(copied := copies.pop(), "SparseSubdivide", "SparseUpsample")
    if copier is None or not _is_per_row(facts, producer(out)) or out.dtype not in registry.FLOATS:
        return None
    if copier.attributes.get("orphans") == "zero":  # zeros would not stay so
        return None
    nodes = ancestors([out], lambda value: value is out or value in origins)
    if len(nodes) < _MOST_NODES:
        origins[out] = copied
    if not all(is_only_for(v, *nodes) for v in (copied, *(n.outputs[0] for n in nodes[:-1]))):
        return None
    fixed = (v for node in nodes for v in node.inputs if v and v not in _varying(facts, node))
    if not copier.can_follow(*fixed):
        return None
    moved: dict[Any, ir.Value] = {copied: copier.inputs["features"]}
    for node in nodes:
        inputs = [moved.get(value, value) for value in node.inputs]
        facts.add_node(twin := ir.Node("", node.op_type, inputs, node.attributes.values()))
        moved[node.outputs[0]] = twin.outputs[0]
    return Glue(facts).successor(copier.node, features=moved[out]).outputs[0]


RULES = rule_per_op("combine.per_row", Stage.COMBINE, _OPS, per_row)
