"""Keys that are a voxel's cell in a coarser grid, one column at a time."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeVar

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import constant_part, unwrap, wrap
from companionforge_rewrite.analysis.terms import Expr
from companionforge_rewrite.registry import INT32_RANGE, INTEGERS

from .coords import columns_of

T = TypeVar("T")


@dataclass(frozen=True)
class Cell:
    """A key that is `floor((coords[:, column] + shift) / size) + constant`."""

    column: int
    size: int
    shift: int
    constant: int
    dtypes: frozenset[ir.DataType]  # those in which the sum gives the graph's result


def cells_of(facts: Facts, keys: Sequence[Expr], coords: ir.Value, row: t.Var) -> list[Cell]:
    columns = columns_of(facts, coords, row)
    cells = [_cell(facts.trace(key, coords), columns) for key in keys]
    if len({cell.column for cell in cells}) < len(cells):
        raise MatchFailureError("two keys divide the same column")
    if all(cell.size == 1 for cell in cells):
        raise MatchFailureError("the keys are columns of one tensor, with nothing to compute")
    return cells


def as_divided(facts: Facts, coords: ir.Value, cells: Collection[Cell]) -> ir.Value:
    """The coords in a dtype that overflows as the graph's cells do."""
    for dtype in INTEGERS:
        if all(dtype in cell.dtypes for cell in cells):
            return Glue(facts).cast(facts.current(coords), dtype)
    raise MatchFailureError("the keys are computed in different dtypes")


def _cell(key: Expr, columns: Sequence[t.Load]) -> Cell:
    constant = constant_part(key)
    cell = key - constant
    dividend, size = cell.args if isinstance(cell, t.Quotient) else (cell, 1)
    for column, element in enumerate(columns):
        shift = unwrap(dividend) - element
        if all(isinstance(number, int) and number in INT32_RANGE for number in (shift, size)):
            dtypes = frozenset(d for d in INTEGERS if wrap(element + shift, d) == dividend)
            return Cell(column, size, shift, constant, dtypes)  # type: ignore[arg-type]
    if (
        isinstance(cell, t.Select)
        and t.find(t.Quotient, cell.then)
        and t.find(t.Quotient, cell.otherwise)
    ):
        raise MatchFailureError(
            "the coords are divided by truncation, so the cells on both sides of zero are one; "
            "the TorchScript exporter makes this of `//`"
        )
    raise MatchFailureError("a key is not an exact floor division of one column of the coords")


def batch_column_of(sizes: Sequence[int]) -> int:
    """Of four columns, the first that is not divided."""
    if len(sizes) == 4 and 1 not in sizes:
        raise MatchFailureError("no column keeps the batch items apart")
    return sizes.index(1) if len(sizes) == 4 else -1


def spatial(values: Sequence[T], batch_column: int) -> list[T]:
    return [value for column, value in enumerate(values) if column != batch_column]
