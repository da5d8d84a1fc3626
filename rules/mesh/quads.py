"""Lifting: the rows round each flagged edge, kept where all four exist, are a dual grid's quads."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError, Stage, near_miss, rule_per_op
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import quotient, unflatten, variable
from companionforge_rewrite.analysis.logic import (
    all_,
    at_least_zero,
    conjuncts,
    is_condition,
    is_fixed,
    is_zero,
    not_,
    select,
)
from companionforge_rewrite.analysis.terms import Expr
from companionforge_rewrite.analysis.transform import substitute, substitution
from companionforge_rewrite.registry import INTEGERS

from ..lookup.coords import MAX_CANDIDATES, coords_behind
from ..lookup.grid import Grid
from ..lookup.guards import gathering_if, gathering_last, may_fail
from ..lookup.tracing import trace_lookups
from .selections import counts_in, is_last_use, unselect

RING = 4
MAX_CORNERS = 12
MAX_EDGES = 12


@dataclass(frozen=True)
class Quads:
    """The meaning of a DualQuads node. A ring's entries are rows, or negative for no voxel."""

    row: t.Var
    edge: Expr
    flags: tuple[Expr, ...]  # side by side, each in terms of `row` and `edge`
    rings: tuple[Expr, ...]
    splits: tuple[tuple[int, ...], ...]
    coords: ir.Value | None  # what the entries are in terms of
    order: str = "voxel"

    def guarded_rings(self) -> tuple[Expr, ...]:
        """The rings, gathering only for flagged edges, as the original may."""
        edges = range(len(self.rings) // RING)
        flags = (
            self.flags
            if self.edge == 0
            else [substitute(self.flags[0], {self.edge: e}) for e in edges]
        )
        wanted = [flag if is_condition(flag) else not_(is_zero(flag)) for flag in flags]
        return tuple(gathering_if(wanted[n // RING], entry) for n, entry in enumerate(self.rings))


def _windings(corners: list[Expr]) -> tuple[Expr, list[list[Expr]]]:
    """The number of the list of corners that a quad takes, and the one or two lists."""
    choices = [c for c in corners if isinstance(c, t.Select) and not any(map(is_fixed, c.args[1:]))]
    if not choices:
        return 1, [corners]
    choice = choices[0].condition
    lists = [[substitute(corner, {choice: taken}) for corner in corners] for taken in (1, 0)]
    return select(choice, 1, 2), lists


def _is_own_row(facts: Facts, entry: Expr, row: t.Var, coords: ir.Value | None) -> bool:
    """Whether an entry that the graph does not test is the voxel itself, which always exists."""
    match entry:
        case t.Select(t.Found(table, query), t.Row() as found, _) if found == t.Row(table, query):
            keys = (facts.trace(substitute(key, {table.row: row}), coords) for key in table.keys)
            return tuple(keys) == query
    return entry == row


def _read(
    facts: Facts, out: ir.Value, count: t.Size, width: int, coords: ir.Value | None
) -> Quads | None:
    quad, shape = t.Var("quad", count), facts.shape(out) or ()
    corners = [
        facts.trace(t.Load(out, unflatten(quad * width + n, shape)), coords) for n in range(width)
    ]
    place, corners, masks = unselect(facts, corners, quad, coords)
    *corners, keep = trace_lookups(facts, (*corners, all_(masks)), coords)
    if (
        place is quad
        or t.variables(*corners, keep) != {place}
        or not all(map(t.reads_data, corners))
    ):
        return None
    sizes = t.find(t.Size, place.extent)
    rows = (
        (facts.shape(coords) or ())[0] if coords else sizes[0] if len(sizes) == 1 else place.extent
    )
    edges = quotient(place.extent, rows)
    if not isinstance(edges, int) or edges > MAX_EDGES or edges * rows != place.extent:
        return None
    row, edge = t.Var("row", rows), variable("edge", edges)
    at = substitution({place: row * edges + edge})
    number, lists = _windings([at(corner) for corner in corners])
    ring = list(dict.fromkeys(corner for corners in lists for corner in corners))
    if len(ring) != RING:
        return None

    # A test of the corners after they were wound must hold the same for either winding.
    windings = [{number.condition: n} for n in (1, 0)] if isinstance(number, t.Select) else [{}]
    tests, *others = (
        set(
            conjuncts(
                all_(substitute(p, w) if t.find(t.Found, p) else p for p in conjuncts(at(keep)))
            )
        )
        for w in windings
    )
    if others not in ([], [tests]):
        return None
    exists = [set(conjuncts(at_least_zero(entry))) for entry in ring]
    if not any(needs and needs <= tests for needs in exists):
        return None
    for entry, needs in zip(ring, exists, strict=True):
        if not needs <= tests and not _is_own_row(facts, entry, row, coords):
            raise near_miss(
                "a quad is kept although one of its voxels may not exist",
                "Keep a quad only where all four rows are not negative.",
                out,
            )
    flag = all_(tests.difference(*exists))
    if t.find(t.Found, flag, number):
        raise near_miss(
            "a quad depends on more voxels than its own four",
            "Filter the faces after they are made.",
            out,
        )
    # The original may gather only for the edges that an earlier mask has kept.
    gathering = set(filter(may_fail, conjuncts(flag))) if len(masks) > 1 else set()
    if len(gathering) > 1:
        raise near_miss(
            "several masks in turn gather for the edges that they keep", "Use one mask.", out
        )
    flag = gathering_last(flag) if gathering else flag
    return Quads(
        row,
        edge,
        (flag if number == 1 else select(flag, gathering_if(flag, number), 0),),
        tuple(substitute(entry, {edge: n}) for n in range(edges) for entry in ring),
        tuple(tuple(map(ring.index, corners)) for corners in lists),
        coords,
    )


def _quads(facts: Facts, out: ir.Value) -> Quads | None:
    counts, shape = counts_in(facts, out), facts.shape(out) or ()
    if out.dtype not in INTEGERS or not counts:
        return None
    width = quotient(t.product(shape), counts[-1])
    if (
        not isinstance(width, int)
        or not RING <= width <= MAX_CORNERS
        or shape[0] != quotient(shape[0], counts[-1]) * counts[-1]
    ):
        return None
    first = t.Var("quad", counts[-1]) * width
    samples = tuple(t.Load(out, unflatten(first + corner, shape)) for corner in (0, 1))
    lookups = t.find(t.Found, *trace_lookups(facts, samples))

    def is_source(coords: ir.Value) -> bool:
        queries = (found.query for found in t.find(t.Found, *trace_lookups(facts, samples, coords)))
        return all(
            e.value is coords for query in queries for e in t.find(t.Load, *query) if e.is_data()
        )

    def is_no_grid(coords: ir.Value) -> bool:
        """As the products are that a key is the sum of."""
        try:
            Grid(facts, lookups[0].table, coords, t.Var("row", lookups[0].table.row.extent))
        except MatchFailureError:
            return True
        return False

    candidates = coords_behind(facts, lookups[0].table.keys) if lookups else ()
    sources = filter(is_source, itertools.islice(candidates, MAX_CANDIDATES))
    coords = min(sources, key=is_no_grid, default=None)
    quads = _read(facts, out, counts[-1], width, coords)
    return quads if quads and is_last_use(facts, out, counts[-1]) else None


def _by_edge(facts: Facts, out: ir.Value) -> Quads | None:
    """The quads of one edge after those of another, as a loop over the axes gives them."""
    node = out.producer()
    if node is None or node.op_type != "Concat" or node.attributes.get_int("axis") != 0:
        return None
    found = [
        _quads(facts, part) if part and facts.is_private(part) else None for part in node.inputs
    ]
    parts = [quads for quads in found if quads and quads.edge == 0]
    if len(parts) < len(found) or len({(p.row, p.splits, p.coords) for p in parts}) > 1:
        return None
    flags, rings = (
        tuple(e for p in parts for e in getattr(p, name)) for name in ("flags", "rings")
    )
    return replace(parts[0], flags=flags, rings=rings, order="edge")


def dual_quads(op: Any, out: ir.Value) -> ir.Value | None:
    """The rows round each flagged edge, where all four exist, become DualQuads(flags)."""
    facts = Facts.of(out)
    if out.dtype not in INTEGERS or not counts_in(facts, out):
        return None
    quads = _by_edge(facts, out) or _quads(facts, out)
    if quads is None:
        return None
    glue, width, shape = Glue(facts), len(quads.splits[0]), facts.shape(out) or ()
    flags = [glue.tensor(flag, (quads.row, quads.edge), ir.DataType.INT32) for flag in quads.flags]
    faces = glue.idiom(
        "DualQuads",
        [glue.concat(flags, axis=1)],
        (quotient(t.product(shape), width), width),
        quads,
        (
            *quads.rings,
            *(key for found in t.find(t.Found, *quads.rings) for key in found.table.keys),
        ),
        ir.DataType.INT64,
    )
    assert out.dtype is not None
    return glue.cast(glue.reshape(faces, shape), out.dtype)


_LAST_OPS = ("Concat", "Flatten", "Gather", "GatherND", "Reshape", "Where")

RULES = rule_per_op("mesh.quads", Stage.LIFT, _LAST_OPS, dual_quads)
