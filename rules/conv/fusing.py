"""What the three forms' rules have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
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


def kernel_weight(
    glue: Glue, weight: ir.Value, kernel: Sequence[int] = (), order: Sequence[int] = ()
) -> ir.Value:
    """A [out, taps, in] weight in spconv's layout. Taps of no known geometry lie along `k0`."""
    shape = glue.shape(weight)
    if list(order) != sorted(order):
        out, tap, channel = (variable(f"w{axis}", size) for axis, size in enumerate(shape))
        element = t.Load(weight, (out, glue.facts.table(np.array(order), tap), channel))
        weight = glue.like(weight, element, (out, tap, channel))
    return glue.reshape(weight, (shape[0], *(kernel or (shape[1], 1, 1)), shape[2]))


def only_table(conditions: Sequence[t.Expr]) -> t.Table:
    """The one table in which all taps look for their rows."""
    tables = {found.table for found in t.find(t.Found, *conditions)}
    if len(tables) != 1:
        raise MatchFailureError(
            "the taps search several tables" if tables else "the rows come from no known lookup"
        )
    return tables.pop()


def features_of(glue: Glue, features: ir.Value, table: t.Table) -> ir.Value:
    """The rows of `features` that have a key. Unless sizes say so, there may be more."""
    rows, channels = glue.shape(features)
    row = variable("source", glue.facts.sizes.resolve(table.row.extent))
    if never_negative(table.row.extent - rows - 1):
        raise MatchFailureError("there are more keys than rows of features", features)
    channel = variable("channel", channels)
    return glue.like(features, t.Load(features, (row, channel)), (row, channel))
