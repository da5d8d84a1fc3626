"""The most that a model may ask of the toolkit. docs/files.md states each."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from companionforge_rewrite.errors import ModelError
from companionforge_rewrite.graphs import subgraphs

MAX_NODES = 1_000_000
# Protobuf reads 100 levels of messages, and each subgraph takes three.
MAX_NESTING = 30
# In elements. Past this, the analysis leaves an operation on constants as it is.
MAX_FOLDED = 2**16
# In elements: how far a fused op's operand may outgrow the constants that it is made from.
MAX_GROWTH = 2**25
# NonZero masks, each made from rows that the one before kept. Tracing them is quadratic.
MAX_MASKS_IN_A_ROW = 64
# In elements: what a sparse tensor may become when it is read.
MAX_DENSIFIED = 2**26

TOO_DEEP = f"its subgraphs and function calls nest deeper than the limit of {MAX_NESTING}"


def check_extent(nodes: int, nesting: int) -> None:
    if nodes > MAX_NODES:
        raise ModelError(
            f"it has more than the limit of {MAX_NODES:,} nodes, counting a function's at each call"
        )
    if nesting > MAX_NESTING:
        raise ModelError(TOO_DEEP)


class _Extent(NamedTuple):
    nodes: int
    nesting: int


def check_calls(model: ir.Model) -> None:
    """Refuse a model that inlining would take past the limits, without inlining it."""
    extents: dict[ir.Graph, _Extent] = {}
    entered: set[ir.Graph] = set()

    def extent(graph: ir.Graph, depth: int) -> _Extent:
        if graph in extents:
            return extents[graph]
        if graph in entered:
            raise ModelError("its functions call one another in a cycle")
        entered.add(graph)
        nodes, nesting = len(graph), 0
        check_extent(nodes, depth)
        for node in graph:
            function = model.functions.get(node.op_identifier())
            for body in (*subgraphs(node), *([] if function is None else [function.graph])):
                inner = extent(body, depth + 1)
                nodes, nesting = nodes + inner.nodes, max(nesting, inner.nesting + 1)
        check_extent(nodes, nesting)
        return extents.setdefault(graph, _Extent(nodes, nesting))

    if model.functions:
        extent(model.graph, 0)
        for function in model.functions.values():  # the inliner also works on unused ones
            extent(function.graph, 0)
