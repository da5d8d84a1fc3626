"""The changes between two outlines. There are none only if a pairing maps one onto the other."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from companionforge_rewrite.diffing.calls import as_run, runs_as_written
from companionforge_rewrite.diffing.matching import match
from companionforge_rewrite.diffing.outline import (
    GRAPH,
    SCOPE,
    Kind,
    Node,
    Outline,
    Pairs,
    Port,
    corresponds,
    readers_of,
)
from companionforge_rewrite.diffing.regions import Region, find_regions, unpaired_nodes
from companionforge_rewrite.diffing.result import Change, ChangeKind
from companionforge_rewrite.diffing.spelling import type_in
from companionforge_rewrite.diffing.tensors import Tolerance, measure
from companionforge_rewrite.terminal import counted, listed

MAX_LISTED_OPS = 6
MAX_LISTED_NODES = 3
_OF_FUSIONS = (ChangeKind.LOST_FUSION, ChangeKind.FUSION)


@dataclass(frozen=True)
class Leniency:
    """How far weights may differ."""

    ignore_weights: bool = False
    tolerance: Tolerance | None = None


def find_changes(before: Outline, after: Outline, leniency: Leniency) -> list[Change]:
    """The changes, by kind in the order of `ChangeKind`, and then as the model runs."""
    changes = _changes(before, after, leniency)
    is_altered = any(change.kind is not ChangeKind.WEIGHT for change in changes)
    if is_altered and not (runs_as_written(before) and runs_as_written(after)):
        # A fused node counts each time that it is called, wherever it is defined.
        run = as_run(before), as_run(after)
        found = _changes(*run, Leniency(ignore_weights=True))
        fusions = [replace(c, outlines=run) for c in found if c.kind in _OF_FUSIONS]
        changes = [*fusions, *map(_as_plain, changes)]
    rank = {kind: number for number, kind in enumerate(ChangeKind)}
    return sorted(changes, key=lambda c: (rank[c.kind], -(c.largest_difference or 0)))


def _changes(before: Outline, after: Outline, leniency: Leniency) -> list[Change]:
    pairs = _in_order(before, after) or match(before, after)
    return list(_Comparison(before, after, pairs, leniency).changes())


def _as_plain(change: Change) -> Change:
    if change.kind not in _OF_FUSIONS:
        return change
    return replace(change, kind=ChangeKind.REPLACED if change.after else ChangeKind.REMOVED)


def _in_order(before: Outline, after: Outline) -> Pairs | None:
    """Pair the n-th with the n-th, if that leaves nothing but changed weights."""
    if len(before.nodes) != len(after.nodes):
        return None
    pairs = dict(zip(before.nodes, after.nodes, strict=True))
    for old, new in pairs.items():
        if old.is_weight and new.is_weight and type_in(old.op) == type_in(new.op):
            continue
        if old.label != new.label or any(_rewired(old, new, pairs)):
            return None
    # Weights that only traded places are better told as a change of wiring.
    moved = [(old.op, new.op) for old, new in pairs.items() if old.op != new.op]
    return pairs if moved == [] or sorted(dict(moved)) != sorted(dict(moved).values()) else None


def _rewired(old: Node, new: Node, pairs: Pairs) -> Iterator[tuple[str, Port | None, Port | None]]:
    for slot in old.sources | new.sources:
        first, second = old.sources.get(slot), new.sources.get(slot)
        if not corresponds(first, second, pairs):
            yield slot, first, second


def _differences(before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[str]:
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            yield f"{name}: {before.get(name, 'none')} -> {after.get(name, 'none')}"


def _port_text(port: Port | None) -> str:
    if port is None:
        return "none"
    node, output = port
    return f"value {output} of {node}" if output or len(node.outputs) > 1 else str(node)


def _listed(nodes: Iterable[Node]) -> str:
    return listed(list(dict.fromkeys(map(str, nodes))), MAX_LISTED_NODES)


def _census(nodes: Iterable[Node]) -> str:
    counts = Counter(node.title for node in nodes).most_common()
    text = ", ".join(f"{count} {title}" for title, count in counts[:MAX_LISTED_OPS])
    return text + ", ..." * (len(counts) > MAX_LISTED_OPS)


def _real(nodes: list[Node]) -> list[Node]:
    """The nodes that the user would count."""
    return [node for node in nodes if node.kind is Kind.OP] or nodes


def _weights(node: Node) -> tuple[str, ...]:
    return tuple(source.op for source, _ in node.sources.values() if source.is_weight)


def _subject(nodes: list[Node]) -> str:
    if functions := [f"'{n.op}'" for n in nodes if n.is_function_end and n.kind is Kind.RESULTS]:
        return f"function {', '.join(functions)}"
    nodes = _real(nodes)
    if fused := [node for node in nodes if node.is_fused]:
        others = len(nodes) - len(fused)
        return _listed(fused) + f" with {counted(others, 'other node')}" * bool(others)
    if len(nodes) > 1:
        return counted(len(nodes), "node")
    return f"unused constant {nodes[0]}" if nodes[0].kind is Kind.CONSTANT else str(nodes[0])


@dataclass
class _Comparison:
    before: Outline
    after: Outline
    pairs: Pairs
    leniency: Leniency

    def changes(self) -> Iterator[Change]:
        for line in _differences(self.before.versions, self.after.versions):
            yield Change(ChangeKind.VERSION, line)
        for kind in (Kind.INPUT, Kind.OUTPUT):
            yield from self._interface(kind)
        loose = unpaired_nodes(self.before, self.after, self.pairs)
        if loose:
            yield from map(self._region, find_regions(self.before, self.after, self.pairs, loose))
        reshared: Pairs = {}
        for old in self.before.nodes:
            if (new := self.pairs.get(old)) is None:
                continue
            if old.kind is Kind.CONSTANT:
                yield from self._constant(old, new)
                continue
            details = [] if old.is_interface else list(self._relabelled(old, new))
            for slot, first, second in _rewired(old, new, self.pairs):
                ends = [port[0] for port in (first, second) if port]
                if not loose.isdisjoint(ends) or (old.kind is Kind.INPUT and len(ends) == 1):
                    continue  # told with its region, or with the interface
                if [end.op for end in ends if end.kind is Kind.CONSTANT] == [ends[0].op] * 2:
                    reshared[old] = new
                elif slot == SCOPE:
                    details.append(f"moved from {self._where(old) or 'the main graph'}")
                else:
                    details.append(f"{slot}: {_port_text(first)} -> {_port_text(second)}")
            if details:
                yield self._change(ChangeKind.CHANGED, str(new), details, [old], [new])
        if reshared:
            summary = f"equal constants are shared differently by {counted(len(reshared), 'node')}"
            details = [_listed(reshared.values())]
            yield Change(
                ChangeKind.SHARING, summary, (*details,), "", (*reshared,), (*reshared.values(),)
            )

    def _change(
        self,
        kind: ChangeKind,
        summary: str,
        details: Iterable[str],
        before: list[Node],
        after: list[Node],
        largest: float | None = None,
    ) -> Change:
        where = self._where((after or before)[-1])
        return Change(kind, summary, (*details,), where, (*before,), (*after,), largest)

    @functools.cached_property
    def _owners(self) -> dict[Node | None, str]:
        """What each subgraph is, by its parameters."""
        return {
            source.scope: f"{slot.removeprefix(GRAPH)} of {node}"
            for node in (*self.before.nodes, *self.after.nodes)
            for slot, (source, _) in node.sources.items()
            if slot.startswith(GRAPH)
        }

    def _where(self, node: Node) -> str:
        path = []
        scope = node if node.kind is Kind.PARAMETERS else node.scope
        while scope is not None:
            path.append(
                f"function '{scope.op}'" if scope.op else self._owners.get(scope, "a graph")
            )
            scope = scope.scope
        return ", in ".join(path)

    def _interface(self, kind: Kind) -> Iterator[Change]:
        olds, news = ([n for n in o.nodes if n.kind is kind] for o in (self.before, self.after))
        kept = {old: self.pairs[old] for old in olds if old in self.pairs}
        paired = {*kept, *kept.values()}
        for nodes, verb in ((olds, "removed"), (news, "added")):
            for node in (node for node in nodes if node not in paired):
                sides = ([node], []) if nodes is olds else ([], [node])
                details = [f"{name}: {text}" for name, text in node.attributes.items()]
                yield self._change(ChangeKind.INTERFACE, f"{node} was {verb}", details, *sides)
        for old, new in kept.items():
            details = list(self._relabelled(old, new))
            if kind is Kind.INPUT and bool(old.sources) != bool(new.sources):
                details.append(f"it {'now has a' if new.sources else 'no longer has a'} default")
            if details:
                yield self._change(ChangeKind.INTERFACE, str(new), details, [old], [new])
        if list(kept.values()) != [node for node in news if node in paired]:
            orders = (", ".join(node.op for node in nodes) for nodes in (olds, news))
            yield Change(ChangeKind.INTERFACE, f"the order of the {kind}s", (" -> ".join(orders),))

    def _relabelled(self, old: Node, new: Node) -> Iterator[str]:
        if old.op != new.op:
            yield f"{'name' if old.is_interface else 'op'}: {old.op} -> {new.op}"
        if old.attributes != new.attributes:
            given = old.attributes.keys() | new.attributes.keys()
            first, second = (
                {name: text for name, text in node.defaults.items() if name in given}
                | node.attributes
                for node in (old, new)
            )
            yield from _differences(first, second)
        if old.outputs != new.outputs:
            word = "parameters" if old.kind is Kind.PARAMETERS else "outputs"
            yield f"{word}: {list(old.outputs)} -> {list(new.outputs)}"

    def _constant(self, old: Node, new: Node) -> Iterator[Change]:
        if old.op == new.op:
            return
        is_weight = old.is_weight and new.is_weight
        same_type = type_in(old.op) == type_in(new.op)
        if is_weight and same_type and self.leniency.ignore_weights:
            return
        tolerance = self.leniency.tolerance if is_weight else None
        details = [f"{old.title} -> {new.title}"] if old.title != new.title else []
        largest = None
        if same_type and (old.tensor is None or new.tensor is None):
            unmet = ", so the tolerance cannot apply" * bool(tolerance)
            details.append(f"its values differ; a snapshot has only their hash{unmet}")
        elif same_type and old.tensor is not None and new.tensor is not None:
            if old.tensor.dtype == ir.DataType.STRING:
                details.append("its strings differ")
            elif (gap := measure(old.tensor, new.tensor, tolerance)).count or tolerance is None:
                largest = gap.largest
                text = f"largest difference {largest:.3g}" + " (a zero's sign or a NaN's bits)" * (
                    not largest
                )
                if (size := old.tensor.size) > 1:
                    text += f" at {list(gap.index)}; {gap.count} of {size} values differ"
                details.append(text + " beyond the tolerance" * bool(tolerance))
            else:
                return
        name = f" '{new.name or old.name}'" if new.name or old.name else ""
        readers = _listed(reader for _, reader in self._readers[new])
        summary = f"{type_in(new.op)}{name}, read by {readers or 'nothing'}"
        kind = ChangeKind.WEIGHT if is_weight and same_type else ChangeKind.CONSTANT
        yield self._change(kind, summary, details, [old], [new], largest)

    @functools.cached_property
    def _readers(self) -> dict[Node, list[tuple[str, Node]]]:
        return readers_of(self.after.nodes)

    def _region(self, region: Region) -> Change:
        olds, news = region.before, region.after
        # Beside unfused layers, only its weights tell that a fused node is still the same layer.
        by_weights = any(_weights(node) for node in (*olds, *news) if not node.is_fused)
        had, has = (
            Counter((node.op, by_weights and _weights(node)) for node in side if node.is_fused)
            for side in (olds, news)
        )
        if olds and news:
            kind, summary = ChangeKind.REPLACED, f"{_subject(olds)} became {_subject(news)}"
        else:
            kind, summary = ChangeKind.REMOVED if olds else ChangeKind.ADDED, _subject(olds or news)
        if had - has:
            kind, summary = ChangeKind.LOST_FUSION, summary + " was removed" * (not news)
        elif has - had and olds:
            kind = ChangeKind.FUSION
        details = [
            f"{word}: {_census(_real(nodes))}"
            for word, nodes in (("before", olds), ("after", news))
            if len(_real(nodes)) > 1
        ]
        if region.exits:
            details.append(f"feeds {_listed(region.exits.values())}")
        change = self._change(kind, summary, details, olds, news)
        return replace(change, exits=tuple(region.exits.items()))
