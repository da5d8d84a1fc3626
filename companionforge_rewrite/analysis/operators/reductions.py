"""Operators that combine the elements along an axis."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from companionforge_rewrite.analysis.algebra import (
    accumulated,
    apply,
    maximum,
    minimum,
    multiply,
    quotient,
    wrap,
)
from companionforge_rewrite.analysis.logic import all_, in_range, select
from companionforge_rewrite.analysis.operators.elementwise import is_exact
from companionforge_rewrite.analysis.operators.site import (
    Site,
    Tensor,
    UnknownError,
    describes,
)
from companionforge_rewrite.analysis.terms import Expr, Index, Sum, Var, product, total

# Integer reductions are written out, which suits the columns of coords and of shapes.
MAX_UNROLLED = 16
_INNER = "inner"  # the axis that MatMul sums over, and the only one that does not broadcast

_UNROLLED: dict[str, Callable[[list[Expr]], Expr]] = {
    "ReduceSum": total,
    "ReduceProd": lambda items: functools.reduce(multiply, items),
    "ReduceMax": lambda items: functools.reduce(maximum, items),
    "ReduceMin": lambda items: functools.reduce(minimum, items),
}


def _reduced(
    site: Site, op: str, dtype: ir.DataType, sizes: Sequence[Expr], item: Callable[[Index], Expr]
) -> Expr | None:
    if not is_exact(dtype):
        if op != "ReduceSum":
            return None
        over = tuple(site.variable(axis, size) for axis, size in enumerate(sizes))
        return sum_over(over, item(over))
    count = product(sizes)
    if not isinstance(count, int) or not 0 < count <= MAX_UNROLLED:
        return None
    items = [item(at) for at in itertools.product(*map(range, sizes))]  # type: ignore[arg-type]
    result = _UNROLLED[op](items)
    if site.node.op_type in ("ReduceSum", "ReduceProd", "Einsum"):
        return accumulated(result, dtype, tuple(items))
    return wrap(result, dtype)


def sum_over(axes: Sequence[Expr], body: Expr) -> Expr:
    for axis in reversed(axes):
        body = Sum(axis, body) if isinstance(axis, Var) else body
    return body


@describes(*_UNROLLED)
def _reduce(site: Site) -> Tensor:
    x, given = site[0], site.integers("axes", 1)
    every = [] if site.attribute("noop_with_empty_axes") else range(x.rank)
    axes = sorted(map(x.axis, given or every))
    shown = [a for a in range(x.rank) if site.attribute("keepdims", 1) == 1 or a not in axes]

    def element(index: Index) -> Expr | None:
        def item(at: Index) -> Expr:
            digits = dict(zip(shown, index, strict=True)) | dict(zip(axes, at, strict=True))
            return x[[digits[axis] for axis in range(x.rank)]]

        return _reduced(site, site.node.op_type, x.dtype, [x.shape[a] for a in axes], item)

    return Tensor(x.dtype, tuple(1 if a in axes else x.shape[a] for a in shown), element)


def _times(dtype: ir.DataType, first: Expr, second: Expr) -> Expr:
    return multiply(first, second) if is_exact(dtype) else apply("Mul", dtype, (first, second))


def _contract(site: Site, labels: Sequence[Sequence[object]], result: Sequence[object]) -> Tensor:
    """An Einsum, given the labels of each operand's axes and of the result's."""
    operands = site.operands()
    sizes: dict[object, Expr] = {}
    for x, own in zip(operands, labels, strict=True):
        for label, size in zip(own, x.shape, strict=True):
            seen = sizes.get(label, 1)
            is_exact_match = label == _INNER and label in sizes
            merge = site.same if is_exact_match else site.facts.sizes.broadcast
            sizes[label] = merge(seen, size)
    summed = [label for label in sizes if label not in result]
    dtype = operands[0].dtype

    def element(index: Index) -> Expr | None:
        def item(at: Index) -> Expr:
            digits = dict(zip([*result, *summed], [*index, *at], strict=True))
            factors = (
                x.broadcast([digits[label] for label in own], [sizes[label] for label in own])
                for x, own in zip(operands, labels, strict=True)
            )
            return functools.reduce(functools.partial(_times, dtype), factors)

        return _reduced(site, "ReduceSum", dtype, [sizes[label] for label in summed], item)

    return Tensor(dtype, tuple(sizes[label] for label in result), element)


@describes("MatMul")
def _matmul(site: Site) -> Tensor:
    left, right = site[0].rank, site[1].rank
    rows, columns = ["row"] * (left > 1), ["column"] * (right > 1)
    return _contract(
        site,
        [[*range(2 - left, 0), *rows, _INNER], [*range(2 - right, 0), _INNER, *columns]],
        [*range(2 - max(left, right), 0), *rows, *columns],
    )


@describes("Einsum")
def _einsum(site: Site) -> Tensor:
    given, arrow, wanted = site.attribute("equation").replace(" ", "").partition("->")

    def labels(letters: str, rank: int) -> list[object]:
        before, dots, after = letters.partition("...")
        return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]

    inputs = [labels(t, x.rank) for t, x in zip(given.split(","), site.operands(), strict=True)]
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    batch = len({label for own in inputs for label in own if isinstance(label, int)})
    return _contract(site, inputs, labels(wanted, len(wanted) - 3 + batch))


@describes("Conv")
def _conv(site: Site) -> Tensor:
    x, weight, rank = site[0], site[1], site[0].rank - 2
    if site.attribute("group", 1) != 1 or site.attribute("auto_pad", "NOTSET").startswith("SAME"):
        raise UnknownError
    pads = site.attribute("pads", [0] * 2 * rank)
    strides, dilations = (site.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    axes = list(zip(x.shape[2:], pads[:rank], pads[rank:], strides, dilations, strict=True))
    spatial = (
        quotient(size + before + after - (kernel - 1) * dilation - 1, stride) + 1
        for (size, before, after, stride, dilation), kernel in zip(
            axes, weight.shape[2:], strict=True
        )
    )

    def element(index: Index) -> Expr:
        channel, *taps = (site.variable(axis, size) for axis, size in enumerate(weight.shape[1:]))
        at = [
            digit * stride - before + tap * dilation
            for digit, tap, (_, before, _, stride, dilation) in zip(
                index[2:], taps, axes, strict=True
            )
        ]
        inside = all_(in_range(digit, size) for digit, size in zip(at, x.shape[2:], strict=True))
        read = select(inside, x[(index[0], channel, *at)], 0.0)
        out = sum_over((channel, *taps), _times(x.dtype, read, weight[(index[1], channel, *taps)]))
        return apply("Add", x.dtype, (out, site[2][index[1:2]])) if site.has(2) else out

    return Tensor(x.dtype, (x.shape[0], weight.shape[0], *spatial), element)
