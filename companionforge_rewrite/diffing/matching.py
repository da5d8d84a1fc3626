"""Pairing the nodes of two outlines, so that few are left over and few pairs differ.

Pairs grow from anchors along the wiring, the likeliest first. This is a heuristic, and the verdict
does not rest on it: `changes` checks every pair, and reports every node that has none.
"""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from companionforge_rewrite.diffing.outline import FEATURES, Kind, Node, Outline, Pairs, corresponds
from companionforge_rewrite.diffing.spelling import type_in

REACH = 3

Item = TypeVar("Item")
Link = tuple[int, Node]  # a number for the slot and the output, and the node at the other end


class Traits(NamedTuple):
    """Hashes to recognise a node by."""

    label: int  # the node with its constants, short of the values of weights
    exact: int  # with those values
    cone: int  # `exact`, of it and of all that it depends on
    sources: tuple[int, ...]  # the nodes up to 1, 2, ... steps before it, short of their constants
    readers: tuple[int, ...]  # and after it


# From the most telling to the least.
_KEYS: tuple[Callable[[Traits], Hashable], ...] = (
    lambda t: (t.exact, t.sources[-1], t.readers[-1]),
    lambda t: (t.label, t.sources[-1], t.readers[-1]),
    lambda t: t.cone,
    lambda t: (t.label, t.sources[-1]),
    lambda t: (t.label, t.readers[-1]),
    lambda t: t.exact,
    lambda t: t.label,
)


def match(before: Outline, after: Outline) -> Pairs:
    pairs = _Matcher(before, after).run()
    _pair_constants(before, after, pairs)
    return pairs


def _classes(
    before: Iterable[Item], after: Iterable[Item], key: Callable[[Item], Hashable]
) -> list[tuple[list[Item], list[Item]]]:
    """The items of each side, for each key that both have."""
    groups: dict[Hashable, tuple[list[Item], list[Item]]] = defaultdict(lambda: ([], []))
    for side, items in enumerate((before, after)):
        for item in items:
            groups[key(item)][side].append(item)
    return [group for group in groups.values() if all(group)]


def _unique(
    before: Iterable[Item], after: Iterable[Item], key: Callable[[Item], Hashable]
) -> Iterator[tuple[Item, Item]]:
    return ((old[0], new[0]) for old, new in _classes(before, after, key) if len(old + new) == 2)


class _Matcher:
    """Pairs all but constants, which count as part of the nodes that read them."""

    def __init__(self, before: Outline, after: Outline) -> None:
        self._sides = [[n for n in o.nodes if n.kind is not Kind.CONSTANT] for o in (before, after)]
        self._sources: dict[Node, list[Link]] = {}
        self._readers: dict[Node, list[Link]] = {}
        self._traits = self._describe([*self._sides[0], *self._sides[1]])
        self._pairs: Pairs = {}
        self._taken: set[Node] = set()
        self._fresh: list[tuple[Node, Node]] = []
        self._offered: set[tuple[Node, Node]] = set()
        self._likely: list[tuple[int, int, Node, Node]] = []
        self._doubtful: list[tuple[int, int, Node, Node]] = []

    def _describe(self, nodes: list[Node]) -> dict[Node, Traits]:
        # Numbers, as the hashes of strings vary from run to run.
        number: dict[Hashable, int] = defaultdict(itertools.count().__next__)
        bare, label, exact, cone = {}, {}, {}, dict[Node, int]()
        for node in nodes:
            self._readers[node] = []
            self._sources[node] = links = []
            constants, weights = [], []
            for slot, (source, output) in node.sources.items():
                if source.kind is not Kind.CONSTANT:
                    links.append((number[slot, output], source))
                    self._readers[source].append((links[-1][0], node))
                    continue
                constants.append((slot, type_in(source.op) if source.is_weight else source.op))
                weights.append(source.op)
            bare[node] = number[node.label]
            label[node] = number[bare[node], *constants]
            exact[node] = number["exact", label[node], *weights]
            cone[node] = hash((exact[node], *[(link, cone[source]) for link, source in links]))

        def surroundings(links: dict[Node, list[Link]]) -> Iterator[tuple[int, ...]]:
            rings = [dict.fromkeys(nodes, 0)]
            for _ in range(REACH):
                seen = {node: hash((bare[node], ring)) for node, ring in rings[-1].items()}
                rings.append(
                    {n: sum([hash((link, seen[far])) for link, far in links[n]]) for n in nodes}
                )
            return zip(*(ring.values() for ring in rings[1:]), strict=True)

        around = zip(nodes, surroundings(self._sources), surroundings(self._readers), strict=True)
        return {n: Traits(label[n], exact[n], cone[n], back, on) for n, back, on in around}

    def run(self) -> Pairs:
        self._pair_named()
        for old, new in _unique(*self._free(), lambda node: self._traits[node].cone):
            self._pair(old, new)
        for old, new in _unique(*self._free(), lambda node: self._traits[node].exact):
            if any(source.is_weight for source, _ in old.sources.values()):
                self._pair(old, new)
        self._grow()
        for key in _KEYS:
            self._pair_in_order(key, evenly=True)
        self._grow(doubtful=True)
        self._pair_in_order(_KEYS[1], evenly=False)
        # Readers that were alike when their source was paired may be the only ones left by now.
        old_nodes, _ = self._free()
        sources = dict.fromkeys(source for node in old_nodes for _, source in self._sources[node])
        self._fresh = [(old, self._pairs[old]) for old in sources if old in self._pairs]
        self._grow(doubtful=True)
        for old, new in [pair for pair in self._pairs.items() if self._is_stray(*pair)]:
            self._unpair(old, new)
        self._unpair_glue()
        return self._pairs

    def _free(self) -> tuple[list[Node], list[Node]]:
        before, after = ([n for n in side if self._is_free(n)] for side in self._sides)
        return before, after

    def _is_free(self, node: Node) -> bool:
        return node not in self._taken and not node.is_interface and not node.is_function_end

    def _pair(self, old: Node, new: Node) -> None:
        self._pairs[old] = new
        self._taken.update((old, new))
        self._fresh.append((old, new))

    def _unpair(self, old: Node, new: Node) -> None:
        del self._pairs[old]
        self._taken -= {old, new}

    def _pair_named(self) -> None:
        before, after = ([n for n in side if not self._is_free(n)] for side in self._sides)
        for olds, news in _classes(before, after, lambda node: (node.kind, node.op)):
            for old, new in zip(olds, news, strict=False):
                self._pair(old, new)
        # What is left of the interface was renamed, if there is as much of it on each side.
        before, after = (
            [n for n in side if n.is_interface and n not in self._taken] for side in (before, after)
        )
        for olds, news in _classes(before, after, lambda node: node.kind):
            if len(olds) == len(news):
                for old, new in zip(olds, news, strict=True):
                    self._pair(old, new)

    def _pair_in_order(self, key: Callable[[Traits], Hashable], *, evenly: bool) -> None:
        """Reach the stretches that edits cut off: the n-th of a kind is likely still the n-th."""
        classes = _classes(*self._free(), lambda node: key(self._traits[node]))
        for members in sorted(classes, key=lambda members: len(members[0])):
            olds, news = ([n for n in side if n not in self._taken] for side in members)
            if evenly and len(olds) != len(news):
                continue
            # Lazily, since each pair grows over some of those that follow.
            free = [(n for n in side if n not in self._taken) for side in (olds, news)]
            for old, new in zip(*free, strict=False):
                self._pair(old, new)
                self._grow()

    def _grow(self, *, doubtful: bool = False) -> None:
        while True:
            while self._fresh:
                self._offer_neighbours(*self._fresh.pop())
            queue = self._likely or (self._doubtful if doubtful else None)
            if not queue:
                return
            _, _, old, new = heapq.heappop(queue)
            if old not in self._taken and new not in self._taken:
                self._pair(old, new)

    def _offer_neighbours(self, old: Node, new: Node) -> None:
        traits = self._traits
        # Operands may have traded places.
        olds, news = ([source for _, source in self._sources[node]] for node in (old, new))
        alike = dict(_unique(olds, news, lambda node: traits[node].label))
        for slot, (first, _) in old.sources.items():
            second = alike.get(first) or new.sources.get(slot, (None, 0))[0]
            if first in self._taken or first not in traits or second not in traits:
                continue
            self._offer(first, second)
            if traits[first].label != traits[second].label:
                # One of the two may have been inserted.
                skips = [(first, far) for _, far in self._sources[second]]
                for pair in skips + [(far, second) for _, far in self._sources[first]]:
                    if traits[pair[0]].label == traits[pair[1]].label:
                        self._offer(*pair)
        before, after = ([r for r in self._readers[n] if self._is_free(r[1])] for n in (old, new))
        keys: tuple[Callable[[Link], Hashable], ...] = (
            lambda link: (link[0], _KEYS[0](traits[link[1]])),
            lambda link: (link[0], traits[link[1]].label),
            lambda link: link[1].op,
            lambda link: link[0],
        )
        for key in keys if before and after else ():
            for (_, first), (_, second) in _unique(before, after, key):
                self._offer(first, second)

    def _offer(self, old: Node, new: Node) -> None:
        if (old, new) in self._offered or old.kind is not new.kind:
            return
        same_op = old.op == new.op
        if not (self._is_free(old) and self._is_free(new)):
            return
        first, second = self._traits[old], self._traits[new]
        back = sum(a == b for a, b in zip(first.sources, second.sources, strict=True))
        on = sum(a == b for a, b in zip(first.readers, second.readers, strict=True))
        if not same_op and not (back and on):
            return
        self._offered.add((old, new))
        alike = same_op + sum(a == b for a, b in zip(first[:3], second[:3], strict=True))
        crossed = self._crossed(old, new)
        score = 2 * alike + back + on - 2 * crossed
        is_likely = not crossed and (first.label == second.label or (back and on))
        queue = self._likely if is_likely or (same_op and on == REACH) else self._doubtful
        heapq.heappush(queue, (-score, len(self._offered), old, new))

    def _crossed(self, old: Node, new: Node) -> int:
        """How many operands are paired with something else already."""
        return sum(
            source in self._pairs and not corresponds((source, n), new.sources.get(s), self._pairs)
            for s, (source, n) in old.sources.items()
        )

    def _is_stray(self, old: Node, new: Node) -> bool:
        """Whether a pair is two look-alikes in different places, or hides a lost fusion."""
        if old.op != new.op:
            return old.is_fused or new.is_fused
        if old.kind is not Kind.OP or self._traits[old].cone == self._traits[new].cone:
            return False
        if corresponds(old.sources.get(FEATURES), new.sources.get(FEATURES), self._pairs):
            return False
        readers = {reader for _, reader in self._readers[new]}
        if not readers or any(self._pairs.get(r) in readers for _, r in self._readers[old]):
            return False
        return old.is_fused or self._crossed(old, new) > 0

    def _downstream(self, is_start: Callable[[Node, int], bool]) -> set[Node]:
        found: set[Node] = set()
        for node in self._traits:
            if any(port[0] in found or is_start(*port) for port in node.sources.values()):
                found.add(node)
        return found

    def _unpair_glue(self) -> None:
        """The nodes that come and go with a fusion belong to it, even if some look alike."""
        pending = [node for side in self._free() for node in side if node.is_fused]
        if not pending:
            return
        weighted = self._downstream(lambda source, _: source.is_weight)
        featured = self._downstream(lambda source, output: source.is_fused and output == 0)
        unlike = {}
        for old, new in self._pairs.items():
            first, second = self._traits[old], self._traits[new]
            is_index_math = featured.isdisjoint((old, new)) and not weighted >= {old, new}
            is_glue = first.label != second.label or is_index_math
            if old.kind is Kind.OP and first.cone != second.cone and is_glue:
                unlike[old] = unlike[new] = (old, new)
        seen = set(pending)
        while pending:
            node = pending.pop()
            for _, near in (*self._sources[node], *self._readers[node]):
                if near in unlike and near in self._taken and not near.is_fused:
                    self._unpair(*unlike[near])
                    seen.update(unlike[near])
                    pending += unlike[near]
                if near not in seen and near not in self._taken:
                    seen.add(near)
                    pending.append(near)


def _pair_constants(before: Outline, after: Outline, pairs: Pairs) -> None:
    """Pair the constants in like slots: equal ones first, since a constant may be shared."""
    slots = [
        (source, new.sources[slot][0])
        for old in before.nodes
        if (new := pairs.get(old)) is not None
        for slot, (source, _) in old.sources.items()
        if slot in new.sources and source.kind is new.sources[slot][0].kind is Kind.CONSTANT
    ]
    read = {s for side in (before, after) for node in side.nodes for s, _ in node.sources.values()}
    taken: set[Node] = set()

    def pair(candidates: Iterable[tuple[Node, Node]]) -> None:
        for old, new in candidates:
            if old not in taken and new not in taken:
                pairs[old] = new
                taken.update((old, new))

    def pair_unread(key: Callable[[Node], Hashable], *, both: bool) -> None:
        free = (
            [n for n in side.nodes if n.kind is Kind.CONSTANT and n not in taken]
            for side in (before, after)
        )
        for members in _classes(next(free), next(free), key):
            olds, news = (sorted(side, key=read.__contains__) for side in members)
            wanted = all if both else any
            pair(p for p in zip(olds, news, strict=False) if wanted(n not in read for n in p))

    pair((old, new) for old, new in slots if old.op == new.op)
    pair_unread(lambda node: node.op, both=False)
    pair(slots)
    pair_unread(lambda node: type_in(node.op), both=True)
