"""Finding what several traces of one module compute alike."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import onnx_ir as ir

from companionforge_rewrite.graphs import subgraphs


class EqualValues:
    """Maps a value to the first that is computed in the same way, and rewires its readers."""

    def __init__(self, graphs: Sequence[ir.Graph]) -> None:
        self._first: dict[ir.Value, ir.Value] = {}
        self._known: dict[Hashable, Sequence[ir.Value]] = {}
        for graph in graphs:
            self._note("inputs", graph.inputs)
            for weight in graph.initializers.values():
                self._note(_contents(weight.const_value), [weight])
            for node in graph:
                self._rewire(node)
                self._note(_signature(node, {}), node.outputs)

    def __getitem__(self, value: ir.Value) -> ir.Value:
        return self._first.get(value, value)

    def _note(self, key: Hashable, values: Sequence[ir.Value]) -> None:
        for value, first in zip(values, self._known.setdefault(key, list(values)), strict=True):
            self._first[value] = first
            first.type = first.type or value.type  # one path's output may be a step on another

    def _rewire(self, node: ir.Node) -> None:
        for reader in (node, *(inner for graph in subgraphs(node) for inner in graph.all_nodes())):
            for slot, value in enumerate(reader.inputs):
                reader.replace_input_with(slot, value and self[value])


def _signature(node: ir.Node, local: dict[ir.Value | None, Hashable]) -> Hashable:
    """`local` stands for the values of subgraphs, which are known by their places."""

    def of_values(values: Iterable[ir.Value | None]) -> Hashable:
        return tuple(local.get(value, value) for value in values)

    def of_attribute(content: Any) -> Hashable:
        if not isinstance(content, ir.Graph):
            return _contents(content) if isinstance(content, ir.TensorProtocol) else repr(content)
        local.update({v: _contents(v.const_value) for v in content.initializers.values()})
        for value in (*content.inputs, *(value for inner in content for value in inner.outputs)):
            local[value] = len(local)
        return *(_signature(inner, local) for inner in content), of_values(content.outputs)

    attributes = tuple((name, of_attribute(each.value)) for name, each in node.attributes.items())
    is_given = tuple(bool(value.name) for value in node.outputs)
    return node.op_identifier(), of_values(node.inputs), attributes, is_given


def _contents(tensor: Any) -> Hashable:
    return tensor.dtype, tuple(tensor.shape), hashlib.sha256(tensor.tobytes()).digest()
