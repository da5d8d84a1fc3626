"""Keeping scatters from depending on the thread count.

onnxruntime's ScatterND shares the updates out among its threads, which race where indices repeat.
Its ScatterElements shares out the columns, and takes the updates of each in order, as PyTorch does.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from companionforge_rewrite.errors import ExportError
from companionforge_rewrite.pytorch.translations.operands import Builder


def ordered_scatter(new: Builder, node: ir.Node) -> ir.Value | None:
    """A ScatterND, into a matrix with a row per cell. `canonical.scatter_rows` reads it back."""
    data, cells, updates = filter(None, node.inputs)
    if _is_distinct(cells):
        return None
    if cells.shape is None or not isinstance(depth := cells.shape[-1], int):
        raise ExportError(f"{node.name} is a ScatterND of unknown rank, whose threads may race")
    shape, row = new.Shape(data), cells
    for axis in range(depth) if depth > 1 else ():
        size = new.Gather(shape, axis)
        # Gather wraps a negative digit, and fails on one that would reach into another cell.
        digit = new.Gather(new.Range(0, size, 1), new.Gather(cells, [axis], axis=-1))
        row = new.Add(new.Mul(row, size), digit) if axis else digit
    updates = new.Flatten(updates, axis=len(cells.shape) - 1)
    rows = new.Expand(new.Flatten(row, axis=len(cells.shape) - 1), new.Shape(updates))
    reduction = node.attributes.get_string("reduction", "none")
    result = new.ScatterElements(new.Flatten(data, axis=depth), rows, updates, reduction=reduction)
    return new.Reshape(result, shape, allowzero=1)


def _constant(value: ir.Value | None) -> np.typing.NDArray[np.int64] | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _before(node: ir.Node) -> ir.Node | None:
    return next(filter(None, node.inputs)).producer()


def _is_distinct(cells: ir.Value) -> bool:
    """Whether no two rows of indices can name one cell, as those of a mask or of a slice."""
    if (array := _constant(cells)) is not None:
        rows = array.reshape(-1, array.shape[-1])
        return bool((rows >= 0).all()) and len(np.unique(rows, axis=0)) == len(rows)
    node = cells.producer()
    if node is None or node.op_type not in ("Transpose", "Unsqueeze"):
        return False
    source = _before(node)
    if node.op_type == "Transpose":
        return source is not None and source.op_type == "NonZero"
    while source is not None and source.op_type == "Slice":
        source = _before(source)
    if source is None or source.op_type != "Range":
        return False
    start, step, axes = map(_constant, (source.inputs[0], source.inputs[2], node.inputs[1]))
    return start == 0 and step == 1 and axes in (1, -1)
