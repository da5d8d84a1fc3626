"""Taps: which row of the features each output row reads, and with what weight."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError, near_miss
from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import unflatten, variable
from companionforge_rewrite.analysis.pairs import equalities, expand_pairwise, pairwise_table
from companionforge_rewrite.analysis.terms import Expr, product, variables
from companionforge_rewrite.analysis.transform import substitute
from companionforge_rewrite.analysis.views import is_view, sliced_from

from ..lookup.probes import Probes
from .paths import Path, UnlikeError, row_axis

MAX_TAPS = 4096


@dataclass(frozen=True)
class Features:
    """The tensor that taps read, as an element in terms of `row` and `channel`."""

    element: Expr
    row: Expr
    channel: Expr


@dataclass(frozen=True)
class Taps(Probes):
    """Probes of `features`, whose rows are multiplied by `weight`."""

    features: Features
    weight: Expr


@dataclass(frozen=True)
class Neighbours:
    """The meaning of a TapSum node: its taps, in the order of its weight."""

    out_row: t.Var
    runs: tuple[Taps, ...]


def gathered_taps(facts: Facts, path: Path, out_row: t.Var) -> Taps:
    axis = row_axis(path, out_row)
    assert axis is not None
    assert isinstance(path.term, t.Load)
    if (row := path.term.index[axis]) in path.summed:
        assert isinstance(row, t.Var)
        path = _as_lookup(facts, path, row, out_row)
    return _taps(facts, path, axis)


def own_row_tap(facts: Facts, path: Path, out_row: t.Var) -> Taps:
    """A plain product with the output's own row, as a centre tap is sometimes written."""
    if path.guard != 1 or not isinstance(path.term, t.Load) or out_row not in path.term.index:
        raise UnlikeError
    return _taps(facts, path, path.term.index.index(out_row))


def _as_lookup(facts: Facts, path: Path, row: t.Var, out_row: t.Var) -> Path:
    """A sum over the rows whose keys equal a query has one summand, if no key is repeated."""
    pairs = equalities(expand_pairwise(facts, path.guard, out_row, row), row)
    if not pairs:
        raise UnlikeError
    table, query = pairwise_table(pairs, row)
    return replace(path, guard=t.Found(table, query)).renumbered(row, t.Row(table, query))


def _taps(facts: Facts, path: Path, axis: int) -> Taps:
    def plain(expr: Expr) -> Expr:
        """Without views, and without the packed lists of which no tensor has a row per output."""
        return facts.expand(
            expr, lambda e: is_view(facts, e) or bool(t.find(t.Rank, *e.index)), "plain"
        )

    while True:
        assert isinstance(path.term, t.Load)
        value, index = path.term.value, path.term.index
        row, present, others = (
            plain(index[axis]),
            plain(path.guard),
            (*index[:axis], *index[axis + 1 :]),
        )
        channels = [var for var in path.summed if var in variables(*others)]
        if variables(*others) != set(channels):
            raise UnlikeError  # as in a depthwise convolution
        if variables(row, present).isdisjoint(channels):
            break
        if (unmerged := path.unmerged(row, present, *others)) is None:
            raise near_miss(
                "the row that is gathered differs between channels", "Gather whole rows.", value
            )
        path = unmerged

    tap, by_tap = _merge("tap", [var for var in path.summed if var not in channels], value)
    channel, by_channel = _merge("channel", channels, value)
    count = int(t.bounds(tap)[1]) + 1
    if count > MAX_TAPS:
        raise MatchFailureError(f"it has {count} taps, and the limit is {MAX_TAPS}", value)
    source = variable("source", (facts.shape(value) or ())[axis])
    element = t.Load(value, (*index[:axis], source, *index[axis + 1 :]))
    assert path.weight is not None
    return Taps(
        tap,
        substitute(present, by_tap),
        substitute(row, by_tap),
        (facts.shape(value) or ())[axis],
        Features(sliced_from(facts, substitute(element, by_channel)), source, channel),
        plain(substitute(path.weight, by_tap | by_channel)),
    )


def _merge(name: str, axes: list[t.Var], value: ir.Value) -> tuple[Expr, dict[t.Var, Expr]]:
    """One variable that counts through several, and each of those in terms of it."""
    extents = [axis.extent for axis in axes]
    if not isinstance(product(extents), int):
        raise near_miss(
            f"the number of {name}s is known only at run time",
            "Export with only the number of rows dynamic.",
            value,
        )
    merged = variable(name, product(extents))
    return merged, dict(zip(axes, unflatten(merged, extents), strict=True))
