"""Operators that sort, and the questions that rules ask of their results."""

from __future__ import annotations

from typing import TYPE_CHECKING

import onnx_ir as ir

from companionforge_rewrite.analysis.algebra import unflatten
from companionforge_rewrite.analysis.operators.site import Site, Tensor, UnknownError, describes
from companionforge_rewrite.analysis.terms import Expr, Index, Load, Unsorted, Var, bounds, product
from companionforge_rewrite.analysis.transform import load
from companionforge_rewrite.registry import INTEGERS

if TYPE_CHECKING:
    from companionforge_rewrite.analysis.facts import Facts

INT64 = ir.DataType.INT64
MAX_DIGITS = 16
KEYS, INVERSE, COUNTS = 0, 2, 3  # outputs of Unique


def unique_behind(element: Expr, output: int) -> ir.Node | None:
    """The Unique of which this is an element of that output."""
    node = element.value.producer() if isinstance(element, Load) else None
    if node is None or node.op_identifier() != ("", "Unique", ""):
        return None
    return node if isinstance(element, Load) and element.value.index() == output else None


def is_sorted(node: ir.Node) -> bool:
    return node.attributes.get_int("sorted") != 0


def ranked_by(facts: Facts, rank: Expr) -> Index | None:
    """The digits of the key that an element of a Unique's inverse is the rank of."""
    node = unique_behind(rank, INVERSE)
    keys = node.inputs[0] if node else None
    if node is None or keys is None or keys.dtype not in INTEGERS or not isinstance(rank, Load):
        return None
    shape, axis = facts.shape(keys) or (), node.attributes.get_int("axis")
    if axis is None or len(shape) == 1:
        return (Load(keys, unflatten(rank.index[0], shape)),)
    if (
        axis % len(shape)
        or len(shape) != 2
        or not isinstance(shape[1], int)
        or not 0 < shape[1] <= MAX_DIGITS
    ):
        return None
    return tuple(Load(keys, (rank.index[0], column)) for column in range(shape[1]))


def is_permutation(element: Expr) -> bool:
    """Whether this is an element of an argsort of a whole 1-D tensor."""
    return isinstance(element, Load) and "sorts" in element.value.meta


def sorted_by(order: Load, row: Expr) -> Expr | None:
    """Element `row` of what an argsort puts in ascending order."""
    node: ir.Node = order.value.meta["sorts"]
    is_ascending = node.attributes.get_int("largest") == 0 and is_sorted(node)
    return load(node.inputs[0], (row,)) if is_ascending else None


@describes("Unique")
def _unique(site: Site) -> list[Tensor]:
    x, axis = site[0], site.attribute("axis")
    if site.facts.is_static(x.value):
        raise UnknownError
    count = site.facts.sizes.counted(("unique", x.value, axis, site.node.graph), site.node.graph)
    if x.dtype.is_integer() and (axes := site.facts.axes(x.value)):
        # Keys that were widened for onnxruntime's sake come through narrowing unchanged.
        element = Load(x.value, axes)
        site.node.outputs[KEYS].meta["bounds"] = bounds(site.facts.definition(element) or element)
    shape: Index = (count,)
    length = product(x.shape)
    if axis is not None:
        axis = x.axis(axis)
        shape, length = (*x.shape[:axis], count, *x.shape[axis + 1 :]), x.shape[axis]
    return [
        Tensor(x.dtype, shape),
        Tensor(INT64, (count,), limit=length),
        Tensor(INT64, (length,), limit=count),
        Tensor(INT64, (count,), limit=length + 1),
    ][: len(site.node.outputs)]


@describes("TopK")
def _top_k(site: Site) -> list[Tensor]:
    x, (count,) = site[0], site.sizes(1)
    axis = x.axis(site.attribute("axis", -1))
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    if x.shape != (count,) or site.facts.is_static(x.value):
        return [Tensor(x.dtype, shape), Tensor(INT64, shape)]
    order = site.node.outputs[1]
    order.meta["sorts"] = site.node

    def inverse(index: Index) -> Expr | None:
        """Sorting a permutation inverts it."""
        row = Var("sorted", count)
        first = site.facts.trace(x[(row,)]) if x.dtype == INT64 else 0
        if isinstance(first, Load) and is_permutation(first) and first.index == (row,):
            is_whole = site.facts.shape(first.value) == site.facts.shape(order)
            if is_whole and sorted_by(Load(order, index), 0) is not None:
                return Unsorted(first.value, index[0])
        return None

    return [
        Tensor(x.dtype, shape, lambda index: x[(load(order, index),)]),
        Tensor(INT64, shape, inverse, limit=count),
    ]
