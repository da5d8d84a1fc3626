"""An order of nodes that depends on structure alone.

Operands and outputs are ordered, so a walk back from the outputs meets the nodes of two equal
models in the same order, however symmetric they are. Only unused nodes need more than that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from companionforge_rewrite.diffing.outline import Kind, Node, readers_of
from companionforge_rewrite.diffing.spelling import digest
from companionforge_rewrite.errors import ModelError

MAX_REFINEMENTS = 8


def canonical_order(nodes: list[Node]) -> list[Node]:
    """Sort nodes after their sources. Inputs, and outputs, must come in the model's order."""
    depth = _depths(nodes)

    def deepest_first(node: Node) -> list[Node]:
        # A side branch then lands next to its reader, and swapping operands moves no node.
        return sorted(_sources(node), key=depth.__getitem__, reverse=True)

    place: dict[Node, int] = {}
    functions = (node for node in nodes if node.kind is Kind.RESULTS and node.op)
    for root in (
        *(node for node in nodes if node.kind is Kind.INPUT),
        *(node for node in nodes if node.kind is Kind.OUTPUT),
        *sorted(functions, key=lambda node: node.op),
    ):
        _walk(root, deepest_first, place)
    _place_unused([node for node in depth if node not in place], deepest_first, place)
    return list(place)


def _sources(node: Node) -> list[Node]:
    return [source for source, _ in node.sources.values()]


def _walk(root: Node, sources: Callable[[Node], list[Node]], place: dict[Node, int]) -> list[Node]:
    """Give the next places to `root` and to what it needs, and return the nodes placed."""
    placed = []
    path = {} if root in place else {root: iter(sources(root))}
    while path:
        node, pending = path.popitem()
        source = next((source for source in pending if source not in place), None)
        if source is None:
            place[node] = len(place)
            placed.append(node)
            continue
        path[node] = pending
        if source in path:
            raise ModelError(f"the graph has a cycle through {source}")
        path[source] = iter(sources(source))
    return placed


def _depths(nodes: list[Node]) -> dict[Node, int]:
    """The longest path to each node, in topological order."""
    place: dict[Node, int] = {}
    for node in nodes:
        _walk(node, _sources, place)
    depth: dict[Node, int] = {}
    for node in place:
        depth[node] = max([depth[source] + 1 for source, _ in node.sources.values()], default=0)
    return depth


def _place_unused(
    unused: list[Node], sources: Callable[[Node], list[Node]], place: dict[Node, int]
) -> None:
    """Place nodes by colour. Those joined to a placed one go first, which settles later ties."""
    readers = readers_of(unused)
    colour = _colours(unused, readers, place)

    def rank(node: Node) -> tuple[str, list[int], str]:
        # Weights count last, so that retraining reorders as little as it can.
        weights = "".join(other.op for other in (node, *_sources(node)) if other.is_weight)
        return colour[node], [place.get(source, -1) for source in _sources(node)], weights

    def neighbours(placed: list[Node]) -> Iterator[Node]:
        for node in placed:
            yield from sorted((r for _, r in readers[node] if r not in place), key=rank)

    pending = [iter(sorted((node for node in unused if not readers[node]), key=rank))]
    while pending:
        if (root := next(pending[-1], None)) is None:
            pending.pop()
        else:
            pending.append(neighbours(_walk(root, sources, place)))


def _colours(
    unused: list[Node], readers: dict[Node, list[tuple[str, Node]]], place: dict[Node, int]
) -> dict[Node, str]:
    """Hashes that differ for nodes that differ in what they read, or in what reads them."""

    def mix(*parts: object) -> str:
        return digest([ascii(parts).encode()])

    colour = {n: mix(n.op.partition(" ")[0] if n.is_weight else n.label) for n in unused}
    for _ in range(MAX_REFINEMENTS):
        classes = len(set(colour.values()))
        for node in unused:
            read = [(slot, colour.get(s) or place[s], n) for slot, (s, n) in node.sources.items()]
            colour[node] = mix(colour[node], read)
        for node in reversed(unused):
            colour[node] = mix(colour[node], sorted((slot, colour[r]) for slot, r in readers[node]))
        if len(set(colour.values())) == classes:
            break
    return colour
