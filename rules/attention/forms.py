"""Fusing a GroupedAttention, on coords where its windows are proven, or else on its keys."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError, Stage, check_shape, ops, rule
from companionforge_rewrite.analysis import INTERNAL_DOMAIN, Facts, Glue
from companionforge_rewrite.analysis.glue import index_dtype

from ..lookup.cells import as_divided, batch_column_of, cells_of, spatial
from ..lookup.coords import columns_of, on_some_coords
from .grouped import Groups


def _grouped_attention(op: Any, q: Any, k: Any, v: Any) -> Any:
    return op.GroupedAttention(
        q, k, v, _domain=INTERNAL_DOMAIN, _allow_other_inputs=True, _outputs=["out"]
    )


def _fuse(q: ir.Value, k: ir.Value, v: ir.Value, groups: Groups, /, **windows: Any) -> ir.Value:
    dims: dict[str, Any] = {}
    check_shape(dims, q, ["rows", "heads", "channels"])
    check_shape(dims, k, ["rows", "heads", "channels"])
    check_shape(dims, v, ["rows", "heads", "value_channels"])
    check_shape(dims, windows.get("coords") or windows["groups"], ["rows", "columns"])
    return ops.sparse_window_attention(
        q,
        k,
        v,
        scale=groups.scale,
        mask_value=groups.mask.value,
        mask_mode=groups.mask.mode,
        **windows,
    )


@rule("attention.coordinate", Stage.FUSE, _grouped_attention)
def coordinate(op: Any, out: ir.Value, q: ir.Value, k: ir.Value, v: ir.Value) -> ir.Value:
    """Windows that compare each axis's cell by itself are found from the coords alone."""
    groups, facts = out.meta["meaning"], Facts.of(out)
    if groups.slot is not None or groups.max_window is not None:
        raise MatchFailureError("rows are placed in slots, which only the keyed form checks")
    windows = on_some_coords(facts, groups.keys, lambda coords: _windows(facts, groups, coords))
    return _fuse(q, k, v, groups, **windows)


def _windows(facts: Facts, groups: Groups, coords: ir.Value) -> dict[str, Any]:
    cells = {cell.column: cell for cell in cells_of(facts, groups.keys, coords, groups.row)}
    columns = [cells.get(column) for column in range(len(columns_of(facts, coords, 0)))]
    window = [cell.size if cell else 0 for cell in columns]
    batch_column = batch_column_of(window)
    return {
        "coords": as_divided(facts, coords, cells.values()),
        "batch_column": batch_column,
        "window": spatial(window, batch_column),
        "shift": spatial([cell.shift if cell else 0 for cell in columns], batch_column),
    }


@rule("attention.keyed", Stage.FUSE, _grouped_attention)
def keyed(op: Any, out: ir.Value, q: ir.Value, k: ir.Value, v: ir.Value) -> ir.Value:
    """Any other windows are given by the graph's own keys, so keys that collided still collide."""
    groups = out.meta["meaning"]
    digits = groups.keys if groups.slot is None else (*groups.keys, groups.slot)
    keys = Glue(Facts.of(out), q).stack(digits, (groups.row,), index_dtype(*digits))
    return _fuse(
        q,
        k,
        v,
        groups,
        groups=keys,
        max_window=groups.max_window,
        last_digit="window" if groups.slot is None else "slot",
        repeats=None if groups.slot is None else "equal",
    )
