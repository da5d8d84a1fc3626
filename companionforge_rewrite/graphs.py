"""Walking onnx-ir graphs."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx_ir as ir

from companionforge_rewrite.errors import ModelError, RuleError


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.is_ref():
            continue
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, with those of the nodes in its subgraphs."""
    for reader in (node, *(inner for graph in subgraphs(node) for inner in graph.all_nodes())):
        yield from (value for value in reader.inputs if value is not None)


def bodies(model: ir.Model) -> list[ir.Graph]:
    """The main graph, and that of each function."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    for graph in bodies(model):
        yield from graph.all_nodes()


def parts(main: ir.Graph) -> Iterator[ir.Node | ir.Value]:
    """All nodes and values at any depth, in an order that a clone shares."""
    for graph in (main, *main.subgraphs()):
        yield from (*graph.inputs, *graph.initializers.values())
        for node in graph:
            yield node
            yield from node.outputs


def check_wiring(graph: ir.Graph, known: set[ir.Value] | None = None) -> None:
    """Refuse a graph that reads a value before, or without, computing it."""
    known = set() if known is None else known
    known.update(graph.inputs, graph.initializers.values())

    def check(values: Iterable[ir.Value | None], reader: str) -> None:
        for value in values:
            if value is not None and value not in known:
                fault = "nothing provides"
                if value.producer() is not None:
                    fault = "is computed only later: the graph has a cycle or is not sorted"
                raise ModelError(f"{reader} reads {value.name!r}, which {fault}")

    for node in graph:
        check(node.inputs, f"{node.op_type} node {node.name or ''!r}")
        for subgraph in subgraphs(node):
            check_wiring(subgraph, known)
        known.update(node.outputs)
    check(graph.outputs, "an output")


def put_in_order(graph: ir.Graph) -> None:
    """As `check_wiring`, but sort a graph whose only fault is its order, as runtimes do."""
    try:
        check_wiring(graph)
    except ModelError:
        try:
            graph.sort()
        except ValueError:
            raise ModelError(f"the graph has a cycle through {_on_a_cycle(graph)}") from None
        check_wiring(graph)


def _on_a_cycle(graph: ir.Graph) -> str:
    sources = {
        node: [source for v in reads(node) if (source := v.producer()) is not None]
        for node in graph.all_nodes()
    }
    try:
        graphlib.TopologicalSorter(sources).prepare()
    except graphlib.CycleError as error:
        node = error.args[1][0]
        return f"{node.op_type} node {node.name or node.outputs[0].name!r}"
    return "a subgraph"


def is_sorted(graph: ir.Graph) -> bool:
    place = {node: number for number, node in enumerate(graph.all_nodes())}
    sources = ((node, value.producer()) for node in place for value in node.inputs if value)
    return all(source is None or place[source] < place[node] for node, source in sources)


def needed_nodes(graph: ir.Graph) -> set[ir.Node]:
    """The nodes, at any depth, that some output of `graph` depends on."""
    needed: set[ir.Node] = set()
    pending: list[ir.Value | None] = list(graph.outputs)
    while pending:
        value = pending.pop()
        if value is not None and (node := value.producer()) is not None and node not in needed:
            needed.add(node)
            pending += node.inputs
            pending += [output for subgraph in subgraphs(node) for output in subgraph.outputs]
    return needed


def ancestors(values: Sequence[ir.Value], follow: Callable[[ir.Value], bool]) -> list[ir.Node]:
    """The nodes behind `values`, inputs first, as far back as values pass `follow`."""
    ordered: dict[ir.Node, None] = {}
    entered: set[ir.Node] = set()
    stack = [(value, False) for value in reversed(values)]
    while stack:
        value, inputs_done = stack.pop()
        node = value.producer()
        if node is None or node in ordered or not follow(value):
            continue
        if inputs_done:
            ordered[node] = None
        elif node in entered:
            raise RuleError(f"a rule made node {node.name!r} depend on its own output")
        else:
            entered.add(node)
            stack.append((value, True))
            stack += [(source, False) for source in list(reads(node))[::-1]]
    return list(ordered)
