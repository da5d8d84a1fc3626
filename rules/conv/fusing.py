"""What the rules that fuse a TapSum have in common."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError, check_shape
from companionforge_rewrite.analysis import INTERNAL_DOMAIN, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import variable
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
    row = variable("source", glue.facts.sizes.resolve(table.row.extent))
    if never_negative(table.row.extent - rows - 1):
        raise MatchFailureError("there are more keys than rows of features", features)
    channel = variable("channel", channels)
    return glue.like(features, t.Load(features, (row, channel)), (row, channel))
