"""Searches and scans. ONNX has no operator for them, so each is a Loop of log(n) steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
from onnxscript import evaluator

from companionforge_rewrite.pytorch.translations.operands import (
    BOOL,
    INT32,
    INT64,
    Builder,
    along,
    dtype_of,
    length_of,
    number,
    op,
    shape_of,
    typed,
    widened,
)

Values = Sequence[ir.Value]


def loop(
    going: ir.Value, start: Values, types: Sequence[Any], step: Callable[..., Values]
) -> ir.Node:
    """While `going`: `going, *state = step(body, *state)`. `types` are its dtypes and shapes."""
    types = [(BOOL, []), *types]
    body, inputs = Builder(), [ir.val(None, INT64, []), *(ir.val(None, *each) for each in types)]
    outputs = step(body, *inputs[2:])
    for value, (dtype, shape) in zip(outputs, types, strict=True):
        typed(value, dtype, shape)
    graph = ir.Graph(inputs, outputs, nodes=body.nodes, name="body")
    return ir.node("Loop", [None, going, *start], {"body": graph}, num_outputs=len(start))


def _while(
    going: ir.Value,
    start: Values,
    shape: Sequence[int | ir.SymbolicDim],
    step: Callable[[Builder, ir.Value, ir.Value], Values],
    dtype: ir.DataType = INT64,
) -> Any:
    """Loop on a tensor and an int64 scalar, and give the tensor."""
    dims = [dim if isinstance(dim, int) else None for dim in shape]
    node = loop(going, start, [(dtype, dims), (INT64, [])], step)
    evaluator.default().nodes.append(node)  # type: ignore[attr-defined]  # `op.Loop` repeats inputs
    return op.Identity(node.outputs[0])


def _count_before(
    keys: ir.Value, values: ir.Value, shape: Sequence[Any], *, right: bool, batched: bool = False
) -> Any:
    """A binary search that loops, so that it covers any number of keys."""

    def halve(body: Builder, low: ir.Value, length: ir.Value) -> Values:
        half = body.Div(length, 2)
        middle = body.Add(low, half)
        key = body.GatherElements(keys, middle, axis=-1) if batched else body.Gather(keys, middle)
        stays = body.Greater(key, values) if right else body.GreaterOrEqual(key, values)
        return (
            body.Greater(half, 0),
            body.Where(stays, low, body.Add(low, body.Sub(length, half))),
            half,
        )

    length = length_of(keys, -1)
    zeros = op.Expand(op.Constant(value_int=0), op.Shape(values))
    return _while(op.Greater(length, 0), (zeros, length), shape, halve)


def searchsorted(
    sorted_sequence: ir.Value,
    self: ir.Value | float,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: ir.Value | None = None,
) -> Any:
    keys, values = widened(sorted_sequence, self)
    if sorter is not None:
        keys = op.GatherElements(keys, sorter, axis=-1)
    batched, right = len(shape_of(sorted_sequence)) > 1, right or side == "right"
    places = _count_before(keys, values, shape_of(self), right=right, batched=batched)
    return op.Cast(places, to=INT32) if out_int32 else places


def bucketize(
    self: ir.Value | float, boundaries: ir.Value, out_int32: bool = False, right: bool = False
) -> Any:
    return searchsorted(boundaries, self, out_int32, right)


def isin(
    elements: ir.Value | float,
    test_elements: ir.Value,
    assume_unique: bool = False,
    invert: bool = False,
) -> Any:
    values, keys = widened(elements, test_elements)
    keys = op.Reshape(keys, [-1])
    if dtype_of(test_elements).is_floating_point():
        keys = op.Compress(keys, op.Not(op.IsNaN(keys)))
    keys, _ = op.TopK(keys, op.Shape(keys), largest=False, sorted=True)
    ends = (_count_before(keys, values, shape_of(elements), right=right) for right in (False, True))
    found = op.Less(*ends)
    return op.Not(found) if invert else found


def running_extreme(test: str, self: ir.Value, dim: int) -> Any:
    """`cummax` or `cummin`: each place takes on the best of a stretch that doubles."""
    if not (rank := len(shape_of(self))):
        return op.Identity(self), op.Constant(value_int=0)
    (values,), length = widened(self), length_of(self, dim)
    line = op.Range(0, length, 1)

    def double(body: Builder, best: ir.Value, reach: ir.Value) -> Values:
        back = body.Sub(line, reach)
        earlier = body.Gather(best, body.Where(body.Less(back, 0), line, back), axis=dim)
        own, other = (body.GatherElements(values, places, axis=dim) for places in (best, earlier))
        # The later place wins a tie, and NaN wins over all.
        wins = body.Or(getattr(body, test)(own, other), body.Not(body.Equal(own, own)))
        reach = body.Mul(reach, 2)
        return body.Less(reach, length), body.Where(wins, best, earlier), reach

    start = op.Expand(along(line, dim, rank), op.Shape(self)), op.Constant(value_int=1)
    best = _while(op.Greater(length, 1), start, shape_of(self), double)
    return op.GatherElements(self, best, axis=dim), best


def running_product(x: ir.Value, axis: int) -> Any:
    """Each place takes on the product of a stretch that doubles."""
    length, rank = length_of(x, axis), len(shape_of(x))
    line, one = op.Range(0, length, 1), number(1, x.dtype)
    places = along(line, axis, rank)

    def double(body: Builder, product: ir.Value, reach: ir.Value) -> Values:
        earlier = body.Gather(product, body.Sub(line, reach), axis=axis)
        product = body.Mul(product, body.Where(body.Less(places, reach), one, earlier))
        reach = body.Mul(reach, 2)
        return body.Less(reach, length), product, reach

    start = x, op.Constant(value_int=1)
    return _while(op.Greater(length, 1), start, shape_of(x), double, dtype_of(x))
