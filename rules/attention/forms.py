"""Fusing a GroupedAttention, on coords where its windows are proven, or else on its keys."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError, Stage, check_shape, ops, rule
from companionforge_rewrite.analysis import INTERNAL_DOMAIN, Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import unwrap, wrap
from companionforge_rewrite.analysis.glue import index_dtype
from companionforge_rewrite.analysis.terms import Expr
from companionforge_rewrite.registry import INT32_RANGE, INTEGERS

from ..coords import coords_behind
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


@dataclass(frozen=True)
class _Cell:
    """A key that is `floor((coords[:, column] + shift) / window)`, but for a constant."""

    column: int
    window: int
    shift: int
    dtypes: frozenset[ir.DataType]  # those in which the sum gives the graph's result

    @classmethod
    def of(cls, key: Expr, coords: ir.Value, row: t.Var) -> _Cell:
        key -= dict(t.monomials(key)).get((), 0)
        dividend, window = key.args if isinstance(key, t.Quotient) else (key, 1)
        match t.find(t.Load, dividend), window:
            case [t.Load(value, (index, int(column))) as element], int() if (
                value is coords and index == row
            ):
                shift = unwrap(dividend) - element
                if isinstance(shift, int) and shift in INT32_RANGE and window in INT32_RANGE:
                    dtypes = {d for d in INTEGERS if wrap(element + shift, d) == dividend}
                    return cls(column, window, shift, frozenset(dtypes))
        raise MatchFailureError("a key is not an exact floor division of one column of the coords")


@rule("attention.coordinate", Stage.FUSE, _grouped_attention)
def coordinate(op: Any, out: ir.Value, q: ir.Value, k: ir.Value, v: ir.Value) -> ir.Value:
    """Windows that compare each axis's cell by itself are found from the coords alone."""
    groups, facts = out.meta["meaning"], Facts.of(out)
    failure = MatchFailureError("the windows do not come from one tensor of coords")
    for coords in itertools.islice(coords_behind(facts, groups.keys), 3):
        try:
            return _fuse(q, k, v, groups, **_windows(facts, groups, coords))
        except MatchFailureError as error:
            failure = error
    raise failure


def _windows(facts: Facts, groups: Groups, coords: ir.Value) -> dict[str, Any]:
    found = [_Cell.of(facts.trace(key, coords), coords, groups.row) for key in groups.keys]
    cells = {cell.column: cell for cell in found}
    dtypes = [d for d in INTEGERS if all(d in cell.dtypes for cell in found)]
    if len(cells) < len(found) or not dtypes:
        raise MatchFailureError("the keys divide a column twice, or in different dtypes")
    columns = list(range((facts.shape(coords) or ())[1]))  # type: ignore[arg-type]
    batch_column = -1
    if len(columns) == 4:
        batch_column = next((c for c in columns if c in cells and cells[c].window == 1), -1)
        if batch_column < 0:
            raise MatchFailureError("the windows do not keep batch items apart")
        columns.remove(batch_column)
    if all(cell.window == 1 for cell in found):
        raise MatchFailureError("the keys are columns of one tensor, with nothing to compute")
    return {
        "coords": Glue(facts).cast(facts.current(coords), dtypes[0]),
        "batch_column": batch_column,
        "window": [cells[column].window if column in cells else 0 for column in columns],
        "shift": [cells[column].shift if column in cells else 0 for column in columns],
    }


@rule("attention.keyed", Stage.FUSE, _grouped_attention)
def keyed(op: Any, out: ir.Value, q: ir.Value, k: ir.Value, v: ir.Value) -> ir.Value:
    """Any other windows are given by the graph's own keys, so keys that collided still collide."""
    groups = out.meta["meaning"]
    keys = Glue(Facts.of(out), q).stack(groups.keys, (groups.row,), index_dtype(*groups.keys))
    return _fuse(q, k, v, groups, groups=keys)
