"""What the rules that fuse a TapSum have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError, check_shape
from companionforge_rewrite.analysis import INTERNAL_DOMAIN, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.logic import never_negative

from .taps import Neighbours


def tap_sum_pattern(op: Any, features: Any, weight: Any, bias: Any) -> Any:
    return op.TapSum(
        features, weight, bias, _domain=INTERNAL_DOMAIN, _allow_other_inputs=True, _outputs=["out"]
    )


def checked_neighbours(
    out: ir.Value, features: ir.Value, weight: ir.Value, bias: ir.Value
) -> Neighbours:
    """The meaning of a TapSum whose operands have the shapes of a convolution."""
    neighbours: Neighbours = out.meta["meaning"]
    dims: dict[str, Any] = {}
    check_shape(dims, features, ["rows", "in"])
    check_shape(dims, weight, ["out", sum(run.count for run in neighbours.runs), "in"])
    check_shape(dims, bias, ["out"])
    check_shape(dims, out, ["out_rows", "out"])
    return neighbours


def rows_with_keys(glue: Glue, features: ir.Value, table: t.Table) -> ir.Value:
    """The rows of `features` that have a key. Unless sizes say so, there may be more."""
    rows, channels = glue.shape(features)
    keys = glue.facts.sizes.resolve(table.row.extent)
    if never_negative(keys - rows - 1):
        raise MatchFailureError("there are more keys than rows of features", features)
    if keys == rows:
        return features
    # Too few rows stay too few, for the kernel to refuse.
    first = glue.node("Slice", features, glue.integers([0]), glue.vector([keys]))
    return glue.adopt(first, (keys, channels))


def by_tap(
    glue: Glue, neighbours: Neighbours, entries: Sequence[t.Expr], dtype: ir.DataType
) -> ir.Value:
    """`[out_rows, taps]`, from a formula for each run of taps."""
    row, runs = neighbours.out_row, neighbours.runs
    if all(run.count == 1 for run in runs):
        table = glue.stack(entries, (row,), dtype)
    else:
        columns = zip(entries, runs, strict=True)
        table = glue.concat([glue.tensor(e, (row, run.tap), dtype) for e, run in columns], 1)
    check_shape({}, table, ["out_rows", sum(run.count for run in runs)])
    return table
