"""The indexed form, which is exact whatever made the indices."""

from __future__ import annotations

from typing import Any, Literal

import onnx_ir as ir

from companionforge_rewrite import Stage, ops, rule
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.glue import index_dtype
from companionforge_rewrite.analysis.logic import at_least_zero, select
from companionforge_rewrite.analysis.terms import Expr
from companionforge_rewrite.analysis.transform import assume
from companionforge_rewrite.analysis.views import is_view

from ..lookup.guards import gathering_if, gathering_last
from .fusing import by_tap, checked_neighbours, tap_sum_pattern
from .kernel import kernel_weight
from .taps import Taps

ZeroRow = Literal["none", "first", "last"]


def _under_tests(facts: Facts, run: Taps) -> tuple[Expr, Expr]:
    """A run's condition as comparisons, and its row given that, which needs no clamp."""

    def is_test_or_clamp(element: t.Load) -> bool:
        node = element.value.producer()
        is_clamp = node is not None and node.op_type in ("Max", "Relu")
        return is_clamp or element.value.dtype == ir.DataType.BOOL or is_view(facts, element)

    present, row = (facts.expand(e, is_test_or_clamp, "tests") for e in (run.present, run.row))
    return present, assume([present], row)


def _table_by_where(facts: Facts, run: Taps) -> Expr:
    present = gathering_last(run.present)
    return select(present, gathering_if(present, _under_tests(facts, run)[1]), -1)


def _table_as_given(facts: Facts, run: Taps, rows: Expr) -> tuple[ZeroRow, Expr] | None:
    """The graph's own table, if the op can tell its missing neighbours with no more nodes."""
    for zero_row, padded in (("last", run.row), ("first", run.row + 1)):
        is_real = at_least_zero(rows - 1 - run.row if zero_row == "last" else run.row)
        if isinstance(padded, t.Position) and padded.size == rows + 1 and run.present == is_real:
            return zero_row, padded.operand  # type: ignore[return-value]
    present, entry = _under_tests(facts, run)
    return ("none", entry) if present == at_least_zero(entry) else None


@rule("conv.indexed", Stage.FUSE, tap_sum_pattern)
def indexed(
    op: Any, out: ir.Value, features: ir.Value, weight: ir.Value, bias: ir.Value
) -> ir.Value:
    """A TapSum becomes a SparseConv3D that takes the graph's neighbour table."""
    neighbours, facts = checked_neighbours(out, features, weight, bias), Facts.of(out)
    glue, runs = Glue(facts, features), neighbours.runs
    given = [_table_as_given(facts, run, glue.shape(features)[0]) for run in runs]
    zero_rows = {table and table[0] for table in given}
    if None in zero_rows or len(zero_rows) > 1:
        given = [
            table if table and table[0] == "none" else ("none", _table_by_where(facts, run))
            for table, run in zip(given, runs, strict=True)
        ]
    zero_row, entries = given[0][0], [table[1] for table in given if table]  # type: ignore[index]
    dtype = index_dtype(*entries)
    table = by_tap(glue, neighbours, entries, dtype)
    weight = kernel_weight(glue, weight)
    return ops.sparse_conv3d(features, weight, bias, neighbours=table, zero_row=zero_row)
