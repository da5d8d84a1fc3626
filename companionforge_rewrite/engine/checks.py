"""Assertions for what a fused model believes of its shapes, and does not check by itself."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from companionforge_rewrite import assertions
from companionforge_rewrite.engine.editing import Names
from companionforge_rewrite.engine.trust import Tie

ValueAxis = tuple[ir.Value, int]


class Belief(NamedTuple):
    """Each axis of a value has a fixed size, that of another axis, or any."""

    value: ir.Value
    dims: tuple[int | ValueAxis | None, ...]

    @property
    def values(self) -> list[ir.Value]:
        return [self.value, *(dim[0] for dim in self.dims if isinstance(dim, tuple))]


class _Conditions:
    """The conditions for one graph, by their messages."""

    def __init__(self) -> None:
        self.tape = ir.tape.Tape()
        self.by_message: dict[str, ir.Value] = {}

    def add_tie(self, first: Sequence[ValueAxis], second: Sequence[ValueAxis]) -> None:
        left, right = (" broadcast with ".join(map(_name, side)) for side in (first, second))
        self._equal(f"{left} is as long as {right}", self._length(first), self._length(second))

    def add_belief(self, belief: Belief) -> None:
        value, op = belief.value, self.tape.op
        rank = op("Size", [op("Shape", [value])])
        message = f"{value.name!r} has rank {len(belief.dims)}, as it declares"
        self._equal(message, rank, self._number(len(belief.dims)))
        for axis, dim in enumerate(belief.dims):
            if isinstance(dim, int):
                message = f"{_name((value, axis))} has length {dim}, as it declares"
                self._equal(message, self._length([(value, axis)]), self._number(dim))
            elif dim is not None:
                self.add_tie([(value, axis)], [dim])

    def _equal(self, message: str, first: ir.Value, second: ir.Value) -> None:
        self.by_message[message] = self.tape.op("Equal", [first, second])

    def _number(self, number: int) -> ir.Value:
        return self.tape.op("Constant", [], {"value_int": number})

    def _length(self, axes: Sequence[ValueAxis]) -> ir.Value:
        op = self.tape.op

        def broadcast(first: ir.Value, second: ir.Value) -> ir.Value:
            return op("Where", [op("Equal", [first, self._number(1)]), second, first])

        lengths = [op("Gather", [op("Shape", [value]), self._number(n)]) for value, n in axes]
        return functools.reduce(broadcast, lengths)


def _name(axis: ValueAxis) -> str:
    return f"axis {axis[1]} of {axis[0].name!r}"


def add_checks(model: ir.Model, ties: Sequence[Tie], beliefs: Sequence[Belief]) -> None:
    if not (ties or beliefs):
        return
    by_graph: dict[ir.Graph, _Conditions] = defaultdict(_Conditions)
    for tie in ties:
        sides = ([(model.graph.inputs[slot], number) for slot, number in side] for side in tie)
        by_graph[model.graph].add_tie(*sides)
    for belief in beliefs:
        assert belief.value.graph is not None
        by_graph[belief.value.graph].add_belief(belief)
    names = Names(model)
    for graph, conditions in by_graph.items():
        _require(graph, conditions, names)


def _require(graph: ir.Graph, conditions: _Conditions, names: Names) -> None:
    old, outputs = set(graph), list(graph.outputs)
    interface = {value.name for value in outputs}
    graph.extend(conditions.tape.nodes)
    assertions.require(graph, conditions.by_message)
    for slot, value in enumerate(outputs):
        if value.producer() is None:  # an input, whose name no other value can take
            graph.outputs[slot] = value
    made = [node for node in graph if node not in old]
    for node in made:
        node.name = names.fresh(node.name or node.op_type)
    for value in dict.fromkeys((*outputs, *(node.outputs[0] for node in made))):
        if value.name not in interface:
            value.name = names.fresh(value.name or "check")
