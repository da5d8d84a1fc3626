"""Grouping the nodes that have no pair into "these became those"."""

from __future__ import annotations

from dataclasses import dataclass, field

from companionforge_rewrite.diffing.outline import FEATURES, Kind, Node, Outline, Pairs, Port


@dataclass(eq=False)
class Region:
    before: list[Node] = field(default_factory=list)
    after: list[Node] = field(default_factory=list)
    # The paired nodes that read it, as they were and as they are.
    exits: Pairs = field(default_factory=dict)


def unpaired_nodes(before: Outline, after: Outline, pairs: Pairs) -> set[Node]:
    """Constants that something reads are left to their readers, and the interface to itself."""
    nodes = [*before.nodes, *after.nodes]
    read = {source for node in nodes for source, _ in node.sources.values()}
    wanted = {n for n in nodes if not (n.is_interface or (n.kind is Kind.CONSTANT and n in read))}
    return wanted - {*pairs, *pairs.values()}


def find_regions(before: Outline, after: Outline, pairs: Pairs, loose: set[Node]) -> list[Region]:
    """Each place where a pair reads `loose` nodes claims those behind it, on both sides."""
    place = {node: n for side in (before, after) for n, node in enumerate(side.nodes)}
    exits = []
    for old in filter(pairs.__contains__, before.nodes):
        for slot in old.sources | pairs[old].sources:
            ends = [node.sources[slot] for node in (old, pairs[old]) if slot in node.sources]
            if any(source in loose for source, _ in ends):
                exits.append((place[ends[0][0] if slot in old.sources else old], ends, old))
    claims = _Claims(loose, {port for _, ends, _ in exits for port in ends})
    for _, ends, old in sorted(exits, key=lambda entry: entry[0]):
        claims.claim([source for source, _ in ends]).exits[old] = pairs[old]
    for node in reversed([*before.nodes, *after.nodes]):
        if node in loose and node not in claims.owner:
            claims.claim([node])
    for node in filter(loose.__contains__, before.nodes):
        claims.owner[node].before.append(node)
    for node in filter(loose.__contains__, after.nodes):
        claims.owner[node].after.append(node)
    regions = dict.fromkeys(claims.owner.values())
    return sorted(regions, key=lambda region: place[(region.after or region.before)[-1]])


@dataclass
class _Claims:
    loose: set[Node]
    exits: set[Port]
    owner: dict[Node, Region] = field(default_factory=dict)

    def claim(self, roots: list[Node]) -> Region:
        """Give what is behind `roots` to the earlier region that it touches, or to a new one."""
        found: dict[Node, None] = {}
        touched, pending = [], list(roots)
        while pending:
            node = pending.pop()
            if node in self.owner:
                touched.append(node)
            elif node in self.loose and node not in found:
                found[node] = None
                pending += [source for source, _ in node.sources.values()]
        if fused := [node for node in found if node.is_fused]:
            # Layers that only share their index math stay apart.
            touched = [node for node in map(self._layer_before, fused) if node is not None]
        region = next((self.owner[n] for n in (*roots, *touched) if n in self.owner), Region())
        self.owner.update(dict.fromkeys(found, region))
        return region

    def _layer_before(self, fused: Node) -> Node | None:
        """The claimed node that its features come from, if no exit shows where that one ends."""
        port = fused.sources.get(FEATURES)
        while port is not None and port[0] in self.loose and port not in self.exits:
            if port[0] in self.owner:
                return port[0]
            port = None if port[0].is_fused else port[0].sources.get(FEATURES)
        return None
