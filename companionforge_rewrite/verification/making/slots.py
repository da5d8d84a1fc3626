"""The shapes of a model's inputs, given a number of rows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from companionforge_rewrite.comparison import Array, is_float
from companionforge_rewrite.errors import InputError
from companionforge_rewrite.verification.feeds import required_inputs

_MAX_SETTING = 8  # elements


@dataclass(frozen=True)
class Slot:
    """An input, seen as a table whose rows run along `row_axis`. None in `dims` is their number."""

    name: str
    dtype: np.dtype[Any]
    dims: tuple[int | None, ...]

    @property
    def row_axis(self) -> int:
        return max(range(len(self.dims)), key=lambda axis: self.dims[axis] or math.inf)

    @property
    def columns(self) -> int:
        shape = self.shape(1)
        return math.prod(shape) // shape[self.row_axis]

    @property
    def is_integer(self) -> bool:
        return self.dtype.kind in "iu"

    @property
    def is_setting(self) -> bool:
        """Whether it is a few numbers, such as a grid's size, rather than rows."""
        return None not in self.dims and math.prod(self.shape(1)) <= _MAX_SETTING

    def shape(self, rows: int) -> tuple[int, ...]:
        return tuple(rows if dim is None else dim for dim in self.dims)

    def rows(self, rows: int) -> int:
        return self.shape(rows)[self.row_axis]

    def table(self, array: Array) -> Array:
        return np.moveaxis(array, self.row_axis, 0).reshape(-1, self.columns)

    def with_column(self, array: Array, column: int, values: Any) -> Array:
        table = self.table(array).copy()
        table[:, column] = values
        by_rows = table.reshape(np.moveaxis(array, self.row_axis, 0).shape)
        return np.ascontiguousarray(np.moveaxis(by_rows, 0, self.row_axis))


def slots_of(graph: ir.Graph) -> list[Slot]:
    """One open axis of each input counts rows, and all get as many. Any other is a batch of 1."""
    inputs = required_inputs(graph)
    row_axes, batch_names = {}, set()
    for value in inputs:
        if not isinstance(value.type, ir.TensorType) or value.shape is None:
            raise needs([str(value.name)], "the model does not say its shape")
        dtype = value.type.dtype.numpy()
        if not is_float(dtype) and dtype.kind not in "iub":
            raise needs([str(value.name)], f"it is of type {value.type.dtype.name}")
        open_axes = {i: dim.value for i, dim in enumerate(value.shape) if not isinstance(dim, int)}
        inner = [axis for axis in open_axes if axis < len(value.shape) - 1]
        row_axes[value] = max(inner or open_axes, default=None)
        batch_names |= {
            name for axis, name in open_axes.items() if axis != row_axes[value] and name
        }

    def size(value: ir.Value, axis: int, dim: int | ir.SymbolicDim) -> int | None:
        if isinstance(dim, int):
            return dim
        return None if axis == row_axes[value] and dim.value not in batch_names else 1

    return [
        Slot(str(v.name), v.dtype.numpy(), tuple(size(v, *x) for x in enumerate(v.shape or ())))
        for v in inputs
        if v.dtype is not None
    ]


def needs(inputs: list[str], cause: str) -> InputError:
    return InputError(
        f"cannot make up {' and '.join(map(repr, inputs))}, so give --inputs: {cause}"
    )
