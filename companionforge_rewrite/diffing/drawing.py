"""A few nodes and their neighbours as SVG. Graphviz places the boxes, and sees none of the text."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from html import escape

import pygraphviz

from companionforge_rewrite.diffing.outline import SCOPE, Kind, Node
from companionforge_rewrite.diffing.result import clipped
from companionforge_rewrite.terminal import counted, printable

MAX_MARKED = 50
MAX_LABELLED = 9  # beyond which a box shows its op alone, and the rest on hovering
MAX_NEIGHBOURS = 12
MAX_LINES = 5
MAX_CHARACTERS = 30
CHARACTER_WIDTH, LINE_HEIGHT, PADDING = 7.3, 15, 6
POINTS_PER_INCH = 72


def _sources(node: Node) -> list[Node]:
    return [source for slot, (source, _) in node.sources.items() if slot != SCOPE]


def _nearest_the_end(marked: Sequence[Node]) -> list[Node]:
    """As many as fit, breadth first from the last, so that what is drawn hangs together."""
    members = set(marked)
    chosen: dict[Node, None] = {}
    for root in reversed(marked):
        queue = [root]
        for node in queue:
            if node not in chosen and len(chosen) < MAX_MARKED:
                chosen[node] = None
                queue += [source for source in _sources(node) if source in members]
    return [node for node in marked if node in chosen]


def _lines(node: Node, *, in_full: bool) -> list[str]:
    name = node.op if node.is_interface or node.is_function_end else node.name
    lines = [node.title, name]
    if in_full:
        lines += [f"{key} = {text}" for key, text in sorted(node.attributes.items())]
        lines += [source.title for source in _sources(node) if source.kind is Kind.CONSTANT]
    return [line for line in lines if line]


def draw(
    marked: Sequence[Node], around: Sequence[Node], readers: dict[Node, list[tuple[str, Node]]]
) -> str:
    """Draw `marked` among their neighbours, or just `around` where nothing is marked."""
    core = _nearest_the_end(marked or around)
    if not core:
        return "<p>Nothing here.</p>"
    members = set(marked)
    sources = (s for node in core for s in _sources(node) if s.kind is not Kind.CONSTANT)
    users = (reader for node in core for slot, reader in readers[node] if slot != SCOPE)
    shown = dict.fromkeys(core)
    for group in (sources, users if marked else ()):
        others = dict.fromkeys(node for node in group if node not in members)
        shown.update(dict.fromkeys(itertools.islice(others, MAX_NEIGHBOURS)))

    graph = pygraphviz.AGraph(directed=True, nodesep=0.2, ranksep=0.28)
    numbers = {node: number for number, node in enumerate(shown)}
    texts = {}
    for node, number in numbers.items():
        lines = _lines(node, in_full=node in members) if len(core) <= MAX_LABELLED else [node.title]
        lines[MAX_LINES - 1 :] = ["..."] if len(lines) > MAX_LINES else lines[MAX_LINES - 1 :]
        texts[node] = [clipped(line, MAX_CHARACTERS) for line in lines]
        width, height = (size / POINTS_PER_INCH for size in _size(texts[node]))
        graph.add_node(number, label="", shape="box", fixedsize=True, width=width, height=height)
    for node, number in numbers.items():
        graph.add_edges_from((numbers[s], number) for s in _sources(node) if s in numbers)
    graph.layout("dot")

    parts = [part for edge in graph.edges() for part in _arrow(edge.attr["pos"])]
    for node, number in numbers.items():
        x, y = _point(graph.get_node(number).attr["pos"])
        parts.append(_box(node, texts[node], x, y, is_marked=node in members))
    right, top = _point(graph.graph_attr["bb"])
    width, height = right + 4, 4 - top
    left_out = len(marked) - len(core)
    return f"<p>{counted(left_out, 'earlier node')} not drawn</p>" * (left_out > 0) + (
        f'<svg role="img" viewBox="-2 {top - 2:.0f} {width:.0f} {height:.0f}" '
        f'width="{width:.0f}" style="min-width:{0.6 * width:.0f}px">{"".join(parts)}</svg>'
    )


def _size(lines: list[str]) -> tuple[float, float]:
    width = CHARACTER_WIDTH * max(map(len, lines))
    return width + 2 * PADDING, LINE_HEIGHT * len(lines) + PADDING


def _point(text: str) -> tuple[float, float]:
    x, y = text.split(",")[-2:]
    return float(x), -float(y)  # Graphviz's y points up


def _arrow(spline: str) -> Iterator[str]:
    """Graphviz gives the arrow's tip, and then the control points up to the base of its head."""
    tip, *points = (complex(*_point(point)) for point in spline.split())
    base = tip + 0.7 * (points[-1] - tip)
    corners = (tip, base + 0.4j * (base - tip), base - 0.4j * (base - tip))

    def listed(points: Sequence[complex]) -> str:
        return " ".join(f"{point.real:.1f},{point.imag:.1f}" for point in points)

    yield f'<path d="M{listed(points[:1])}C{listed(points[1:])}L{listed([base])}"/>'
    yield f'<polygon points="{listed(corners)}"/>'


def _box(node: Node, lines: list[str], x: float, y: float, *, is_marked: bool) -> str:
    width, height = _size(lines)
    left, top = x - width / 2, y - height / 2
    hint = "\n".join(escape(printable(line)) for line in _lines(node, in_full=True))
    texts = (
        f'<text x="{x:.1f}" y="{top + LINE_HEIGHT * row - 1:.1f}">{escape(line)}</text>'
        for row, line in enumerate(lines, 1)
    )
    return (
        f'<g class="{"marked" if is_marked else "near"}"><title>{hint}</title>'
        f'<rect x="{left:.1f}" y="{top:.1f}" width="{width:.1f}" height="{height}" rx="4"/>'
        f"{''.join(texts)}</g>"
    )
