"""The most that a model's tensors take at once, when its nodes run in the order of the file."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from companionforge_rewrite.graphs import reads
from companionforge_rewrite.inspection.extents import Extent, Extents
from companionforge_rewrite.inspection.ranges import Range, Ranges, product
from companionforge_rewrite.inspection.survey import (
    Survey,
    gathered_by_loop,
    is_standard,
    node_name,
    op_name,
)

MAX_LARGEST = 5
VIEWS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class LiveTensor:
    name: str
    op: str
    dtype: str | None
    shape: tuple[int, ...] | None
    bytes: int
    is_exact: bool


@dataclass(frozen=True)
class Memory:
    """Peak activation memory in bytes. `at_most` is None where some size has no bound."""

    estimate: int
    at_least: int
    at_most: int | None
    peak_node: str
    largest: tuple[LiveTensor, ...]
    sizes: tuple[Extent, ...]
    unshaped: tuple[str, ...]  # the tensors that are left out, as their rank or dtype is unknown


class Lifetimes:
    """The steps of a graph over which each buffer is held. A view keeps its source's alive."""

    def __init__(self, survey: Survey, graph: ir.Graph, held: Iterable[ir.Value]) -> None:
        self.nodes = list(graph)
        last = max(len(self.nodes) - 1, 0)
        self.spans = {value: [0, last] for value in held}
        self.bodies: dict[int, list[Lifetimes]] = {}
        owners: dict[ir.Value, ir.Value] = {}

        def keep(values: Iterable[ir.Value], step: int) -> None:
            for value in values:
                if span := self.spans.get(owners.get(value, value)):
                    span[1] = max(span[1], step)

        for step, node in enumerate(self.nodes):
            keep(reads(node), step)
            if bodies := [Lifetimes(survey, body, ()) for body in survey.bodies(node)]:
                self.bodies[step] = bodies
            if survey.constants.issuperset(node.outputs):
                continue
            if is_standard(node, *VIEWS) and (source := node.inputs[0]):
                owners[node.outputs[0]] = owners.get(source, source)
            else:
                self.spans.update((value, [step, step]) for value in node.outputs if value.name)
        keep(graph.outputs, last)

    def profile(self, size: Callable[[ir.Value], int]) -> list[int]:
        """The bytes in use while each node runs."""
        changes = [0] * (max(len(self.nodes), 1) + 1)
        for value, (first, last) in self.spans.items():
            changes[first] += size(value)
            changes[last + 1] -= size(value)
        used = list(itertools.accumulate(changes[:-1]))
        for step, bodies in self.bodies.items():
            used[step] += max(max(body.profile(size)) for body in bodies)
        return used

    def buffers(self) -> Iterable[ir.Value]:
        yield from self.spans
        for body in itertools.chain.from_iterable(self.bodies.values()):
            yield from body.buffers()


def estimate(survey: Survey, extents: Extents) -> Memory:
    lifetimes = Lifetimes(survey, survey.graph, survey.inputs)
    known = {value: _bytes(survey, extents.ranges, value) for value in lifetimes.buffers()}
    sizes = {value: found or Range(0, 0, math.inf) for value, found in known.items()}
    used = lifetimes.profile(lambda value: sizes[value].guess)
    step = used.index(max(used))
    live = (value for value, (first, last) in lifetimes.spans.items() if first <= step <= last)
    largest = heapq.nlargest(MAX_LARGEST, live, key=lambda value: sizes[value].guess)
    is_bounded = all(size.high < math.inf for size in sizes.values())
    # What a branch takes is no part of the least, as it may never run.
    least = lifetimes.profile(lambda v: int(sizes[v].low) if v in lifetimes.spans else 0)
    return Memory(
        estimate=used[step],
        at_least=max(least),
        at_most=max(lifetimes.profile(lambda v: int(sizes[v].high))) if is_bounded else None,
        peak_node=node_name(lifetimes.nodes[step]) if lifetimes.nodes else "",
        largest=tuple(_describe(survey, extents.ranges, value, sizes) for value in largest),
        sizes=tuple(extents.found),
        unshaped=tuple(value.name or "" for value, found in known.items() if found is None),
    )


def _bytes(survey: Survey, ranges: Ranges, value: ir.Value) -> Range | None:
    node = value.producer()
    if node and is_standard(node, "SplitToSequence") and node.inputs[0]:
        value = node.inputs[0]
    elif node and is_standard(node, "SequenceInsert") and node.inputs[1]:
        value = node.inputs[1]  # the list shares the rest
    elif joined := next(filter(gathered_by_loop, value.consumers()), None):
        value = joined.outputs[0]
    dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
    if dtype in (None, ir.DataType.STRING, ir.DataType.UNDEFINED):
        return None
    if survey.facts.shape(value) is None:
        return None
    bits = product((ranges.count(value), Range.exactly(dtype.bitwidth)))
    return Range.of(*(end if math.isinf(end) else (end + 7) // 8 for end in bits))


def _describe(
    survey: Survey, ranges: Ranges, value: ir.Value, sizes: Mapping[ir.Value, Range]
) -> LiveTensor:
    node, shape, size = value.producer(), survey.facts.shape(value), sizes[value]
    return LiveTensor(
        value.name or "",
        op_name(node) if node else "input",
        value.dtype.name.lower() if value.dtype else None,
        None if shape is None else tuple(ranges.size(length).guess for length in shape),
        size.guess,
        size.low == size.high,
    )
