"""An outline as it runs: each call replaced by its function's nodes, and nothing unused."""

from __future__ import annotations

from dataclasses import replace

from companionforge_rewrite.diffing.defaults import drop_defaults
from companionforge_rewrite.diffing.ordering import canonical_order
from companionforge_rewrite.diffing.outline import GRAPH, OPERAND, SCOPE, Kind, Node, Outline, Port
from companionforge_rewrite.diffing.spelling import NO_DEFAULT
from companionforge_rewrite.diffing.weights import mark_weights
from companionforge_rewrite.limits import check_extent

# For each output of a node, the port that now gives it. An omitted argument has none.
_Ports = dict[Node, dict[int, Port]]


def runs_as_written(outline: Outline) -> bool:
    """Whether each fused node is in use, and in no function."""
    needed = set(_needed([node for node in outline.nodes if node.is_interface]))
    return all(node in needed for node in outline.nodes if node.is_fused)


def as_run(outline: Outline) -> Outline:
    expansion = _Expansion(outline)
    ends = [node for node in outline.nodes if node.is_interface]
    ports = expansion.copy(expansion.in_order(ends))
    nodes = _needed([ports[end][0][0] for end in ends])
    result = Outline(outline.versions, nodes)
    drop_defaults(result)
    mark_weights(nodes)
    return Outline(outline.versions, canonical_order(nodes))


def _needed(ends: list[Node]) -> list[Node]:
    """`ends`, and then all that they depend on."""
    nodes, seen = list(ends), set(ends)
    for node in nodes:
        for source, _ in node.sources.values():
            if source not in seen:
                seen.add(source)
                nodes.append(source)
    return nodes


class _Expansion:
    def __init__(self, outline: Outline) -> None:
        self._place = {node: number for number, node in enumerate(outline.nodes)}
        ends = (n for n in outline.nodes if n.is_function_end and n.kind is Kind.RESULTS)
        self._bodies = {end.op: self.in_order([end]) for end in ends}
        self._count = 0

    def in_order(self, ends: list[Node]) -> list[Node]:
        return sorted(_needed(ends), key=self._place.__getitem__)

    def copy(self, nodes: list[Node], call: Node | None = None, depth: int = 0) -> _Ports:
        """Copy the main graph, or a function's body for `call`."""
        self._count += sum(node.kind is Kind.OP for node in nodes)
        check_extent(self._count, depth)
        ports: _Ports = {}
        for node in nodes:
            found = {slot: ports[old].get(n) for slot, (old, n) in node.sources.items()}
            if call and node.scope and node.scope.is_function_end:
                found[SCOPE] = call.sources.get(SCOPE)
            new = replace(node, sources={slot: port for slot, port in found.items() if port})
            if call and node.is_function_end:
                if node.kind is Kind.PARAMETERS:
                    call.attributes = node.attributes | call.attributes
                ports[node] = _operands(call if node.kind is Kind.PARAMETERS else new)
                continue
            if call:
                new.name = node.name and f"{call.name}/{node.name}"
                _bind_attributes(new, call)
            if node.kind is Kind.OP and not node.is_fused and (body := self._bodies.get(node.op)):
                ports[node] = self.copy(body, new, depth + 1)[body[-1]]
            else:
                ports[node] = {number: (new, number) for number in (0, *node.outputs)}
        return ports


def _operands(node: Node) -> dict[int, Port]:
    slots = (slot for slot in node.sources if slot.startswith(OPERAND))
    return {int(slot.removeprefix(OPERAND)): node.sources[slot] for slot in slots}


def _bind_attributes(node: Node, call: Node) -> None:
    given, node.attributes = node.attributes, {}
    for name, text in given.items():
        value = text
        if text.startswith("@"):
            if graph := call.sources.get(GRAPH + text[1:]):
                node.sources[GRAPH + name] = graph
            value = call.attributes.get(text[1:], NO_DEFAULT)
        if value != NO_DEFAULT:
            node.attributes[name] = value
