"""Scatters, read backwards: which update, if any, lands on an element?"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from companionforge_rewrite.analysis.algebra import (
    apply,
    flatten,
    kept,
    quotient,
    remainder,
    unflatten,
)
from companionforge_rewrite.analysis.logic import all_, any_, in_range, is_fixed, is_zero, select
from companionforge_rewrite.analysis.operators.site import (
    Scattered,
    Site,
    Tensor,
    UnknownError,
    describes,
)
from companionforge_rewrite.analysis.operators.sorts import (
    INVERSE,
    is_permutation,
    ranked_by,
    unique_behind,
)
from companionforge_rewrite.analysis.terms import (
    Broadcast,
    Expr,
    Found,
    Index,
    Kept,
    Load,
    Rank,
    Row,
    Selection,
    Sum,
    Table,
    Unsorted,
    Var,
    find,
    product,
    reads_data,
    total,
    variables,
)
from companionforge_rewrite.analysis.transform import assume, substitute

MAX_LISTED = 32  # constant indices in no arithmetic order are tried one by one


@dataclass
class _Landing:
    """The update that lands on an element, if `hit` holds. Several do if `summed` is set."""

    hit: Expr
    source: dict[Expr, Expr]
    summed: Var | None = None


_Solver = Callable[[Index], _Landing]


def _solve_regular(digit: Expr) -> Callable[[Expr], _Landing] | None:
    """Invert a digit of the destination that follows from one axis of the updates alone."""
    if is_fixed(digit):
        return lambda at: _Landing(is_zero(at - digit), {})
    if reads_data(digit) or len(variables(digit)) != 1:
        return None
    (axis,) = variables(digit)
    start = substitute(digit, {axis: 0})
    step = substitute(digit, {axis: 1}) - start
    if isinstance(step, int) and step > 0 and digit == start + axis * step:

        def solve(at: Expr) -> _Landing:
            source = quotient(at - start, step)
            hit = all_((in_range(source, axis.extent), is_zero(remainder(at - start, step))))
            return _Landing(hit, {axis: source})

        return solve
    if not isinstance(axis.extent, int) or axis.extent > MAX_LISTED:
        return None
    places = [substitute(digit, {axis: item}) for item in range(axis.extent)]
    if len(set(places)) < len(places) or not all(isinstance(place, int) for place in places):
        return None
    return lambda at: _Landing(
        any_(is_zero(at - place) for place in places),
        {axis: total(is_zero(at - place) * item for item, place in enumerate(places))},
    )


def _solve_by_data(site: Site, keys: Index, grid: Index, axes: list[Var], reduces: bool) -> _Solver:
    """Invert the digits that data decides."""
    facts, extents = site.facts, [axis.extent for axis in axes]
    row = site.variable("row", product(extents))
    if not isinstance(row, Var):
        raise UnknownError

    def source(at: Expr) -> dict[Expr, Expr]:
        return dict(zip(axes, unflatten(at, extents), strict=True))

    keys = tuple(substitute(key, source(row)) for key in keys)
    flat = flatten([assume([], facts.trace(key)) for key in keys], grid)
    listed, own = _selection_listed(flat, row), len(keys) == 1 and ranked_by(facts, flat)
    order = None
    if isinstance(flat, Load) and is_permutation(flat) and flat.index == (row,):
        order = flat.value if facts.shape(flat.value) == (row.extent,) == grid else None

    def solve(at: Index) -> _Landing:
        if listed is not None:
            selection, width = listed
            place, column = unflatten(flatten(at, grid), (selection.place.extent + 1, width))
            mask = substitute(selection.mask, {selection.place: place})
            hit = all_((in_range(place, selection.place.extent), mask))
            return _Landing(hit, source(Rank(selection, place) * width + column))
        if order is not None:
            return _Landing(1, source(Unsorted(order, at[0])))
        if reduces:
            hit = all_(is_zero(key - digit) for key, digit in zip(keys, at, strict=True))
            return _Landing(hit, source(row), row)
        table = Table(row, keys, grid)
        # Entries of one Unique's inverse are equal just where the elements behind them are.
        if own and unique_behind(rank := assume([], facts.trace(at[0])), INVERSE) is unique_behind(
            flat, INVERSE
        ):
            table, at = Table(row, own, None), ranked_by(facts, rank) or ()
        return _Landing(Found(table, at), source(Row(table, at)))

    return solve


def _selection_listed(flat: Expr, row: Var) -> tuple[Selection, int] | None:
    """The selection whose places a key runs through, and the width of each."""
    for selection in (entry.selection for entry in find(Kept, flat)):
        width = quotient(row.extent, selection.count)
        if not isinstance(width, int) or width < 1:
            continue
        if flat == kept(selection, quotient(row, width)) * width + remainder(row, width):
            return selection, width
    return None


def _solver(site: Site, axes: Index, destination: Index, reduces: bool) -> _Solver:
    traced = [site.facts.trace(digit) for digit in destination]
    regular: dict[int, Callable[[Expr], _Landing]] = {}
    solved: set[Var] = set()
    for axis, digit in enumerate(traced):
        if solved.isdisjoint(variables(digit)) and (solve := _solve_regular(digit)):
            regular[axis] = solve
            solved |= variables(digit)
    rest = [axis for axis in range(len(traced)) if axis not in regular]
    free = [axis for axis in axes if isinstance(axis, Var) and axis not in solved]
    if solved & variables(*(traced[axis] for axis in rest)) or bool(rest) != bool(free):
        raise UnknownError
    if rest:
        keys = tuple(substitute(destination[axis], dict.fromkeys(solved, 0)) for axis in rest)
        grid = tuple(site[0].shape[axis] for axis in rest)
        by_data = _solve_by_data(site, keys, grid, free, reduces)

    def landing(index: Index) -> _Landing:
        parts = [solve(index[axis]) for axis, solve in regular.items()]
        parts += [by_data(tuple(index[axis] for axis in rest))] if rest else []
        source = {axis: at for part in parts for axis, at in part.source.items()}
        return _Landing(all_(part.hit for part in parts), source, parts[-1].summed)

    return landing


def _paired(site: Site, indices: Index, updates: Index) -> Index:
    """The shape of both. Exporters broadcast the updates, but mostly give one for each index."""
    pairs = list(zip(indices, updates, strict=True))
    site.facts.sizes.presumed += [pair for pair in pairs if isinstance(pair[1], Broadcast)]
    return tuple(site.same(*pair) for pair in pairs)


def _scatter(site: Site, extents: Index, destination: Callable[[Index], Index]) -> Tensor:
    """`extents` is the shape of the updates, and `destination` says where each one goes."""
    x, updates, reduction = site[0], site[2], site.attribute("reduction", "none")

    def prepare() -> tuple[Index, _Solver]:
        sizes = map(site.facts.sizes.resolve, extents)
        axes = tuple(site.variable(axis, size) for axis, size in enumerate(sizes))
        return axes, _solver(site, axes, destination(axes), reduction != "none")

    def scattered(index: Index) -> Scattered:
        axes, solver = site.facts.remember(site.node, prepare)
        landing = solver(index)
        update = updates[[landing.source.get(axis, axis) for axis in axes]]
        return Scattered(reduction, x[index], landing.hit, update, landing.summed)

    def element(index: Index) -> Expr | None:
        if reduction != "none" and (reduction != "add" or not x.dtype.is_floating_point()):
            return None
        found = scattered(index)
        if reduction == "none":
            return select(found.hit, found.update, found.base)
        added = select(found.hit, found.update, 0.0)
        return apply("Add", x.dtype, (found.base, Sum(found.row, added) if found.row else added))

    return Tensor(x.dtype, x.shape, element, scattered)


@describes("ScatterND")
def _scatter_nd(site: Site) -> Tensor:
    x, indices = site[0], site[1]
    *leading, depth = indices.shape
    if not isinstance(depth, int):
        raise UnknownError
    extents = _paired(site, (*leading, *x.shape[depth:]), site[2].shape)

    def destination(axes: Index) -> Index:
        outer, inner = axes[: len(leading)], axes[len(leading) :]
        return (*(x.position(indices[(*outer, d)], d) for d in range(depth)), *inner)

    return _scatter(site, extents, destination)


@describes("ScatterElements")
def _scatter_elements(site: Site) -> Tensor:
    x, indices = site[0], site[1]
    axis = x.axis(site.attribute("axis", 0))
    extents = _paired(site, indices.shape, site[2].shape)
    return _scatter(
        site, extents, lambda i: (*i[:axis], x.position(indices[i], axis), *i[axis + 1 :])
    )
