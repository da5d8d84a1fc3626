"""Lifting: a sum of gather-or-zero products is a convolution, however it is bracketed.

One GEMM over gathered columns, a bmm and a sum, unrolled taps and pair lists all read as

    out[m, o] = bias[o] + sum over taps t and channels c of
                (features[row(m, t), c] if present(m, t) else 0) * weight[o, t, c]
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import Stage, near_miss, rule_per_op
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import extents, variable
from companionforge_rewrite.analysis.terms import Expr
from companionforge_rewrite.analysis.views import is_view
from companionforge_rewrite.registry import FLOATS

from .paths import Follower, UnlikeError
from .sums import Summand, float_sum, summands_with
from .taps import Features, Neighbours, Taps, gathered_taps, own_row_tap


@dataclass(eq=False)
class _Summand:
    """One term of the sum at the root, and what it turned out to be."""

    term: Expr
    side: int
    is_private: bool
    taps: list[Taps] = field(default_factory=list)
    bias: list[Expr] = field(default_factory=list)

    @property
    def features(self) -> Features | None:
        return self.taps[0].features if self.taps else None

    @property
    def table(self) -> set[ir.Value]:
        """Summands of several taps each are separate layers, unless they read one table."""
        rows = (run.row for run in self.taps if run.count > 1)
        return {element.value for element in t.find(t.Load, *rows)}


def _read(
    facts: Facts, summand: _Summand, row: t.Var, dtype: ir.DataType, own_row: bool
) -> _Summand:
    if not summand.is_private and row in t.variables(summand.term):
        return summand
    try:
        paths = list(Follower(facts, row, dtype).follow(summand.term, own_row=own_row))
        as_taps = own_row_tap if own_row else gathered_taps
        taps = [as_taps(facts, path, row) for path in paths if path.weight is not None]
    except UnlikeError:
        return summand
    if len({run.features for run in taps}) <= 1:
        summand.taps, summand.bias = taps, [path.term for path in paths if path.weight is None]
        summand.bias = summand.bias or [0.0]
    return summand


def _has_taps(summand: _Summand) -> bool:
    return bool(summand.taps)


def _layer(facts: Facts, root: t.Load, row: t.Var) -> tuple[list[_Summand], list[_Summand]] | None:
    """Split the sum into one layer and the rest, unless an earlier node ends that layer."""
    dtype = root.value.dtype
    assert dtype is not None

    def read(summand: Summand) -> _Summand:
        return _read(facts, _Summand(*summand), row, dtype, own_row=False)

    terms = summands_with(facts, root, read, _has_taps)
    if not terms:
        return None
    last = next(filter(_has_taps, reversed(terms)))
    features = last.features
    layer = [
        s
        for s in terms
        if s.bias and (not s.taps or (s.features, s.table) == (features, last.table))
    ]
    rest = [s for s in terms if s not in layer]
    # An even count suggests a kernel whose centre was written as a plain product.
    for summand in [s for s in rest if not s.bias]:
        if sum(run.count for s in layer for run in s.taps) % 2 == 0:
            _read(facts, summand, row, dtype, own_row=True)
            if summand.features == features:
                layer.append(summand)
                rest.remove(summand)
    if {s.side for s in layer} != {s.side for s in terms}:
        return None
    return layer, rest


def tap_sum(op: Any, out: ir.Value) -> ir.Value | None:
    """A sum of gather-or-zero products becomes TapSum(features, weight, bias)."""
    facts = Facts.of(out)
    axes, dtype = facts.axes(out), out.dtype
    if axes is None or dtype is None or not dtype.is_floating_point() or facts.is_static(out):
        return None
    node = out.producer()
    if node and node.op_type == "Gather" and is_view(facts, t.Load(out, axes)):
        return None  # a channel of a layer that ends earlier
    long_axes = [axis for axis in axes if isinstance(axis, t.Var)]
    if len(long_axes) not in (1, 2):
        return None
    for row_axis in long_axes:
        # The same names in every layer, so that layers share what is learned of their indices.
        row = t.Var("row", row_axis.extent)
        channel = variable("out", t.product(a.extent for a in long_axes if a is not row_axis))
        index = tuple(row if a is row_axis else channel if a in long_axes else 0 for a in axes)
        if isinstance(extents([channel])[0], int) and (
            found := _layer(facts, t.Load(out, index), row)
        ):
            return _lift(facts, t.Load(out, index), row, channel, *found)
    return None


def _lift(
    facts: Facts,
    root: t.Load,
    row: t.Var,
    channel: Expr,
    layer: list[_Summand],
    rest: list[_Summand],
) -> ir.Value | None:
    runs, dtype = tuple(run for summand in layer for run in summand.taps), root.value.dtype
    features = runs[0].features
    if sum(run.count for run in runs) < 2 or not isinstance(features.element, t.Load):
        return None
    source = features.element.value
    if facts.is_static(source):
        raise near_miss(
            "the gathered rows are constants: this is an embedding",
            "Nothing: an embedding is no sparse layer.",
            source,
        )
    if all(run.present == 1 for run in runs):
        raise near_miss(
            "no mask or row of zeros stands for a missing neighbour",
            "If a neighbour can be missing, zero the rows where the table is negative.",
            source,
        )
    if dtype not in FLOATS:
        raise near_miss(
            f"the features are {dtype}, which no fused op takes",
            "Use float32, float16 or bfloat16.",
            source,
        )
    if any(channel in t.variables(run.row, run.present) for run in runs):
        raise near_miss(
            "the row that is gathered differs between output channels", "Gather whole rows.", source
        )

    glue = Glue(facts)
    weights = [glue.tensor(run.weight, (channel, run.tap, features.channel), dtype) for run in runs]
    result = glue.idiom(
        "TapSum",
        [
            glue.tensor(features.element, (features.row, features.channel), dtype),
            glue.concat(weights, axis=1),
            glue.tensor(float_sum(dtype, (b for s in layer for b in s.bias)), (channel,), dtype),
        ],
        extents((row, channel)),
        Neighbours(row, runs),
        reads=tuple(part for run in runs for part in (run.row, run.present)),
    )
    total = float_sum(dtype, [t.Load(result, (row, channel)), *(s.term for s in rest)])
    return glue.tensor(total, root.index, dtype)


_LAST_OPS = (
    "Add",
    "MatMul",
    "Einsum",
    "ReduceSum",
    "ScatterND",
    "ScatterElements",
    "Gather",
    "GatherND",
)

RULES = rule_per_op("conv.tap_sum", Stage.LIFT, _LAST_OPS, tap_sum)
