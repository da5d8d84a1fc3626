"""Careful edits of the user's model: nothing changes but what must."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from companionforge_rewrite.graphs import all_nodes, needed_nodes, reads


class Names:
    """Hands out names that no node or value of a model has."""

    def __init__(self, model: ir.Model, *, with_functions: bool = True) -> None:
        self._taken: set[str | None] = set()
        self._counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
        for graph in model.graphs():
            self._taken.update(graph.initializers, (value.name for value in graph.inputs))
        for node in all_nodes(model) if with_functions else model.graph.all_nodes():
            self._taken.update((node.name,), (value.name for value in node.outputs))

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            name = f"{stem}_{next(self._counters[stem]) + 1}"
        self._taken.add(name)
        return name


def take_over(old: ir.Value, new: ir.Value) -> None:
    """Give `new` the uses, the name and the description of `old`."""
    old.name, new.name = new.name, old.name
    if old.type is not None:
        new.type, new.shape = old.type, old.shape
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def unused_nodes(graph: ir.Graph, needed_before: set[ir.Node]) -> list[ir.Node]:
    """What an edit made useless. What was useless before is left out, unless it builds on that."""
    needed = needed_nodes(graph)
    unused: dict[ir.Node, None] = {}
    for node in graph.all_nodes():
        sources = (value.producer() for value in reads(node))
        if node not in needed and (node in needed_before or any(s in unused for s in sources)):
            unused[node] = None
    return list(unused)


def remove(nodes: Sequence[ir.Node]) -> None:
    """Remove nodes, with the initializers that only they read."""
    for node in reversed(nodes):
        assert node.graph is not None
        node.graph.remove(node)
        for slot, value in enumerate(node.inputs):
            node.replace_input_with(slot, None)
            if value is not None and value.graph is not None and _is_spare_initializer(value):
                del value.graph.initializers[str(value.name)]


def _is_spare_initializer(value: ir.Value) -> bool:
    is_interface = value.is_graph_input() or value.is_graph_output()
    return value.is_initializer() and not is_interface and not value.uses()
