"""Operators that are shorthand for others."""

from __future__ import annotations

import functools
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import Stage, any_node, rule
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis.logic import never_negative
from companionforge_rewrite.analysis.terms import product

WAS_BRANCH = "was_branch"  # marks what stands for an If, which is worth removing after a fused op


def node_of(out: ir.Value) -> ir.Node:
    node = out.producer()
    assert node is not None
    return node


def optional_inputs(node: ir.Node, count: int) -> list[Any]:
    return [*node.inputs, *[None] * (count - len(node.inputs))]


@rule("canonical.gemm", Stage.CANONICALISE, any_node("Gemm"))
def gemm(op: Any, out: ir.Value) -> Any:
    """Gemm(a, b, c) = a @ b + c"""
    node = node_of(out)
    a, b, c = optional_inputs(node, 3)
    c = None if node.attributes.get_float("beta") == 0 else c
    if any(node.attributes.get_float(f, 1.0) != 1 for f in ("alpha", "beta")[: 2 if c else 1]):
        return None
    a = op.Transpose(a, perm=[1, 0]) if node.attributes.get_int("transA") else a
    b = op.Transpose(b, perm=[1, 0]) if node.attributes.get_int("transB") else b
    return op.MatMul(a, b) if c is None else op.Add(op.MatMul(a, b), c)


@rule("canonical.clip", Stage.CANONICALISE, any_node("Clip"))
def clip(op: Any, out: ir.Value) -> Any:
    """Clip(x, low, high) = Min(Max(x, low), high)"""
    x, low, high = optional_inputs(node_of(out), 3)
    x = x if low is None else op.Max(x, low)
    return x if high is None else op.Min(x, high)


@rule("canonical.sum", Stage.CANONICALISE, any_node("Sum"))
def variadic_sum(op: Any, out: ir.Value) -> Any:
    """Sum(a, b, c) = a + b + c"""
    return functools.reduce(op.Add, node_of(out).inputs)


@rule("canonical.cast_like", Stage.CANONICALISE, any_node("CastLike"))
def cast_like(op: Any, out: ir.Value) -> Any:
    """CastLike(x, y) = Cast(x), which has no use for y"""
    node = node_of(out)
    if out.dtype is None or node.attributes:
        return None
    return op.Cast(node.inputs[0], to=int(out.dtype))


@rule("canonical.dropout", Stage.CANONICALISE, any_node("Dropout"))
def dropout(op: Any, out: ir.Value) -> Any:
    """Dropout(x) = x, outside training"""
    x, _, training = optional_inputs(node_of(out), 3)
    if training is not None and Facts.of(out).items(training) != (0,):
        return None
    return x


@rule("canonical.compress", Stage.CANONICALISE, any_node("Compress"))
def compress(op: Any, out: ir.Value) -> Any:
    """Compress(x, keep) = x[NonZero(keep)]"""
    node = node_of(out)
    (x, keep), axis = optional_inputs(node, 2), node.attributes.get_int("axis")
    glue = Glue(Facts.of(out), x)
    shape, flags = glue.facts.shape(x), glue.facts.shape(keep)
    if not shape or not flags:
        return None
    length, flat = product(shape) if axis is None else shape[axis % len(shape)], glue.integers([-1])
    if not never_negative(length - flags[0]):  # onnxruntime ignores the flags past the end
        keep = op.Slice(keep, glue.integers([0]), glue.vector([length]))
    places = op.Reshape(op.NonZero(keep), flat)
    return op.Gather(op.Reshape(x, flat) if axis is None else x, places, axis=axis or 0)


@rule("canonical.if", Stage.CANONICALISE, any_node("If"))
def constant_if(op: Any, out: ir.Value) -> Any:
    """If(constant) = the values that its branch hands on, where it only hands them on"""
    node, facts = node_of(out), Facts.of(out)
    match facts.items(optional_inputs(node, 1)[0]):
        case (int(taken),):
            branch = node.attributes["then_branch" if taken else "else_branch"].as_graph()
        case _:
            return None
    results = []
    for value in branch.outputs:
        while (inner := value.producer()) and inner.graph is branch and inner.op_type == "Identity":
            value = optional_inputs(inner, 1)[0]
        if value.graph is branch:
            return None
        results.append(op.Identity(value))
        results[-1].meta[WAS_BRANCH] = True
    for old, new in zip(node.outputs[1:], results[1:], strict=True):
        facts.offer(old, new)
    return results[0]


RULES = [gemm, clip, variadic_sum, cast_like, dropout, compress, constant_if]
