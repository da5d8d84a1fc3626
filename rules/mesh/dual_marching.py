"""Dual marching cubes, as FlexiCubes has it: the case of each cell, its vertices and the quads.

Each step of the op's definition is written here as a formula, and some tensor of the graph must
hold just that. So layout and the choice of operators are free, and the tables must be the standard
ones. What is inside, and which cells are in the grid, stays the graph's own business.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from companionforge_rewrite import Stage, check_shape, near_miss, ops, rule_per_op
from companionforge_rewrite import cube_cases as cube
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import (
    extents,
    flatten,
    position,
    quotient,
    remainder,
    unflatten,
    unwrap,
    wrap,
)
from companionforge_rewrite.analysis.logic import all_, at_least_zero, is_zero, select
from companionforge_rewrite.analysis.operators.sorts import KEYS, is_sorted, unique_behind
from companionforge_rewrite.analysis.terms import Expr
from companionforge_rewrite.analysis.transform import substitute

from ..lookup.tracing import repeats_of, trace_lookups
from .quads import RING
from .selections import counts_in

INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64
CORNERS = len(cube.CORNERS)


class _Proof:
    """The graph's tensors for each step, from the `cells` that a Unique lists."""

    def __init__(self, facts: Facts, cells: ir.Value) -> None:
        self.facts, self.cells = facts, cells
        self.cell = t.Var("cell", (facts.shape(cells) or ())[0])
        self.corner, self.axis = t.Var("corner", CORNERS), t.Var("axis", 3)
        self.place = t.Var("place", RING)
        self._lookups: dict[ir.Value, tuple[t.Table, Expr]] = {}

    def fail(self, step: str) -> Exception:
        return near_miss(
            f"this resembles dual marching cubes, but no tensor holds {step} as the op defines it",
            "Use FlexiCubes of companionforge_rewrite.pytorch.layers.",
            self.cells,
        )

    def at(self, value: ir.Value, row: Expr) -> Expr:
        """A gather from a 1-D tensor."""
        return t.Load(value, (position(row, (self.facts.shape(value) or ())[0]),))

    def table(self, numbers: cube.Table, case: Expr, *others: Expr) -> Expr:
        return self.facts.table(numbers, position(case, len(numbers)), *others)

    def shaped(self, *axes: Expr) -> Iterator[t.Load]:
        for value in self.facts.with_rows(extents(axes)[0]):
            is_exact = value.dtype in (INT64, ir.DataType.BOOL)
            if is_exact and self.facts.shape(value) == extents(axes):
                yield t.Load(value, axes)

    def holding(self, formula: Expr, *axes: Expr) -> Iterator[ir.Value]:
        wanted = self.facts.trace(formula)
        return (e.value for e in self.shaped(*axes) if self.facts.trace(e) == wanted)

    def first(self, step: str, found: Iterator[Any]) -> Any:
        if (result := next(found, None)) is None:
            raise self.fail(step)
        return result

    def lookups(self, *axes: Expr) -> Iterator[tuple[ir.Value, ir.Value, Expr]]:
        """Each tensor that holds a key's row or -1, with the keys and the step from the cell's."""
        for element in self.shaped(*axes):
            match trace_lookups(self.facts, (element,)):
                case [t.Select(t.Found(table, (query,)), row, -1)] if (
                    row == t.Row(table, (query,))
                    and (table.grid, table.reach, table.allows_repeats) == (None, None, False)
                    and query == wrap(unwrap(query), INT64)
                    and isinstance(key := table.keys[0], t.Load)
                    and (key.index, key.value.dtype) == ((table.row,), INT64)
                    and self.facts.shape(key.value) == (table.row.extent,)
                ):
                    self._lookups[element.value] = table, element
                    yield element.value, key.value, unwrap(query) - self.key

    def repeats(self, *lookups: ir.Value) -> ops.Repeats:
        """What some of the tensors that `lookups` gave hold at a repeated key."""
        return repeats_of(self.facts, *map(self._lookups.__getitem__, lookups))

    @property
    def key(self) -> Expr:
        return t.Load(self.cells, (self.cell,))

    def neighbours(self, name: str, step: Expr, *axes: Expr) -> ir.Value:
        """The rows of the cells whose keys are `step` further on."""
        own, wanted = self.facts.trace(self.key), self.facts.trace(step)
        found = (
            rows
            for rows, keys, given in self.lookups(self.cell, *axes)
            if given == wanted
            and self.facts.shape(keys) == (self.cell.extent,)
            and self.facts.trace(t.Load(keys, (self.cell,))) == own
        )
        return self.first(name, found)  # type: ignore[no-any-return]

    def kept(self, element: Expr, *axes: t.Var) -> tuple[dict[Any, Expr], Expr] | None:
        """For an entry of a list that a mask over `axes` keeps: its place, and the mask."""
        facts, shape = self.facts, extents(axes)
        assert isinstance(element, t.Load)
        for entry in t.find(t.Kept, facts.trace(element)):
            selection = entry.selection
            sizes = tuple(map(facts.sizes.resolve, (selection.count, selection.place.extent)))
            if entry.rank == element.index[0] and sizes == (entry.rank.extent, t.product(shape)):  # type: ignore[union-attr]
                mask = substitute(selection.mask, {selection.place: flatten(axes, shape)})
                return dict(zip(axes, unflatten(entry, shape), strict=True)), mask
        return None


def _corner_lookup(proof: _Proof) -> tuple[ir.Value, ir.Value, cube.Table] | None:
    """Each cell's corners, the keys among which they are found, and the strides of the keys."""
    for corners, keys, step in proof.lookups(proof.cell, proof.corner):
        steps = [substitute(step, {proof.corner: k}) for k in range(CORNERS)]
        if all(isinstance(n, int) and abs(n) < 2**61 for n in steps):
            strides = np.array([steps[1], steps[2], steps[4]], np.int64)
            if steps == (cube.CORNERS @ strides).tolist():
                return corners, keys, strides
    return None


def _touches(proof: _Proof, unique: ir.Node, corner_keys: ir.Value, steps: cube.Table) -> ir.Value:
    """The mask of the corners whose cells the Unique lists."""
    facts, listed = proof.facts, unique.inputs[0]
    assert listed is not None
    axes, row = facts.axes(listed) or (), t.Var("row", (facts.shape(corner_keys) or ())[0])
    kept = proof.kept(t.Load(listed, axes), row, proof.corner) if len(axes) == 1 else None
    key = wrap(t.Load(corner_keys, (row,)) - facts.table(steps, proof.corner), INT64)
    if not kept or facts.trace(t.Load(listed, axes)) != facts.trace(substitute(key, kept[0])):
        raise proof.fail("the cells")
    return Glue(facts).tensor(kept[1], (row, proof.corner), INT32)


def _signs(proof: _Proof, corners: ir.Value, corner_keys: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Each cell's inside corners as bits, and the mask of corners that they come from."""
    rows = [t.Load(corners, (proof.cell, k)) for k in range(CORNERS)]

    def bits(inside: ir.Value) -> Expr:
        return t.total(
            all_((at_least_zero(row), proof.at(inside, row))) * 2**k for k, row in enumerate(rows)
        )

    masks = proof.shaped(t.Var("row", (proof.facts.shape(corner_keys) or ())[0]))
    found = (
        (signs, mask.value)
        for mask in masks
        if mask.value.dtype == ir.DataType.BOOL
        for signs in proof.holding(bits(mask.value), proof.cell)
    )
    return proof.first("the signs", found)  # type: ignore[no-any-return]


def _cases(proof: _Proof, signs: ir.Value, strides: cube.Table) -> ir.Value:
    own = t.Load(signs, (proof.cell,))
    step = proof.table(cube.FACING @ strides, own)
    across = t.Load(proof.neighbours("the cells across ambiguous faces", step), (proof.cell,))
    is_ambiguous = (
        at_least_zero(proof.table(cube.IS_AMBIGUOUS, case) - 1)
        for case in (own, proof.at(signs, across))
    )
    case = select(all_((at_least_zero(across), *is_ambiguous)), cube.CASES - 1 - own, own)
    return proof.first("the cases", proof.holding(case, proof.cell))  # type: ignore[no-any-return]


def _check_quads(
    proof: _Proof, out: t.Load, signs: ir.Value, cases: ir.Value, steps: cube.Table
) -> None:
    facts, (cell, axis, place) = proof.facts, (proof.cell, proof.axis, proof.place)
    own, step = t.Load(signs, (cell,)), -facts.table(steps[cube.RINGS], axis, place)
    rings = proof.neighbours("the cells round each edge", step, axis, place)

    def count(row: Expr) -> Expr:
        return proof.table(cube.PATCH_COUNTS, t.Load(cases, (row,)))

    def is_running_total(node: ir.Node) -> bool:
        is_plain = not any(attribute.value for attribute in node.attributes.values())
        return node.op_identifier() == ("", "CumSum", "") and is_plain

    users = (node for value in proof.holding(count(cell), cell) for node in value.consumers())
    ends = proof.first("the numbers of the vertices", filter(is_running_total, users)).outputs[0]

    def vertex(place: Expr) -> Expr:
        row = position(t.Load(rings, (cell, axis, place)), cell.extent)
        edge = position(facts.table(cube.RING_EDGES, axis, place), len(cube.EDGES))
        patch = proof.table(cube.PATCHES, t.Load(cases, (row,)), edge)
        return wrap(wrap(t.Load(ends, (row,)) - count(row), INT64) + patch, INT64)

    corner = select(is_zero(remainder(own, 2) - 1), vertex(place), vertex(RING - 1 - place))
    exist = (at_least_zero(t.Load(rings, (cell, axis, n))) for n in range(RING))
    keep = all_((at_least_zero(proof.table(cube.IS_CUT, own, axis) - 1), *exist))
    kept = proof.kept(out, cell, axis)
    if not kept or facts.trace(kept[1]) != facts.trace(keep):
        raise proof.fail("the cut edges")
    if facts.trace(out) != facts.trace(substitute(corner, kept[0])):
        raise proof.fail("the quads")


def _vertex_list(proof: _Proof, cases: ir.Value) -> ir.Value:
    """The NonZero that gives each vertex's cell and patch."""
    patch = t.Var("patch", cube.MAX_PATCHES)
    exists = at_least_zero(proof.table(cube.PATCH_COUNTS, t.Load(cases, (proof.cell,))) - patch - 1)
    users = (node for mask in proof.holding(exists, proof.cell, patch) for node in mask.consumers())
    lists = (node.outputs[0] for node in users if node.op_identifier() == ("", "NonZero", ""))
    return proof.first("the vertices", lists)  # type: ignore[no-any-return]


def _cells_behind(facts: Facts, out: ir.Value) -> ir.Node | None:
    """The Unique of cells, if `out` has four rows for some of three edges of each."""
    counts = counts_in(facts, out)
    if out.dtype != INT64 or len(counts) != 1 or facts.shape(out) != (counts[0], RING):
        return None
    for entry in t.find(t.Kept, facts.trace(t.Load(out, (t.Var("quad", counts[0]), 0)))):
        cells = facts.owner(quotient(facts.sizes.resolve(entry.selection.place.extent), 3))
        unique = unique_behind(t.Load(cells, ()), KEYS) if cells else None
        if cells and unique and is_sorted(unique) and cells.dtype == INT64:
            return unique if len(facts.shape(cells) or ()) == 1 else None
    return None


def dual_marching(op: Any, out: ir.Value) -> ir.Value | None:
    """Quads that join the patches of the cells round each cut edge become a MeshTopologyExtract."""
    facts = Facts.of(out)
    if (unique := _cells_behind(facts, out)) is None:
        return None
    proof, glue = _Proof(facts, unique.outputs[KEYS]), Glue(facts)
    if (found := _corner_lookup(proof)) is None:
        return None
    (corners, corner_keys, strides), steps = found, cube.CORNERS @ found[2]
    touches = _touches(proof, unique, corner_keys, steps)
    signs, inside = _signs(proof, corners, corner_keys)
    cases = _cases(proof, signs, strides)
    quad = t.Load(out, (t.Var("quad", glue.shape(out)[0]), proof.place))
    _check_quads(proof, quad, signs, cases, steps)
    vertices = _vertex_list(proof, cases)
    given = (
        (rows, keys)
        for rows, keys, step in proof.lookups(proof.cell)
        if step == 0 and facts.can_feed(facts.current(keys), out)
    )
    rows, cell_keys = proof.first("the rows of the cells that were given", given)

    dims: dict[str, Any] = {}
    check_shape(dims, cell_keys, ["rows"])
    check_shape(dims, inside, ["corners"])
    check_shape(dims, touches, ["corners", CORNERS])
    mesh = ops.dual_marching_mesh(
        facts.current(cell_keys),
        facts.current(corner_keys),
        glue.cast(facts.current(inside), INT32),
        touches,
        strides,
        repeats=proof.repeats(corners, rows),
    )
    vertex = t.Var("vertex", glue.shape(vertices)[1])
    owner = position(t.Load(vertices, (0, vertex)), proof.cell.extent)
    patch = t.Load(vertices, (1, vertex))
    fields = [*(t.Load(value, (owner,)) for value in (proof.cells, rows, cases)), patch]
    patches = glue.adopt(mesh.patches, (vertex.extent, len(fields)))
    for column, formula in enumerate(fields):
        if old := next(proof.holding(formula, vertex), None):
            facts.offer(old, glue.like(old, t.Load(patches, (vertex, column)), (vertex,)))
    if old := next(
        proof.holding(t.Load(corners, (owner, proof.corner)), vertex, proof.corner), None
    ):
        facts.offer(old, glue.adopt(mesh.corners, glue.shape(old)))
    return glue.adopt(mesh.quads, glue.shape(out))


RULES = rule_per_op("mesh.dual_marching", Stage.FUSE, ("Gather", "GatherND"), dual_marching)
