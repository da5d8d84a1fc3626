"""What translations ask of their operands. The exporter types only those that it passes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import opset18

op: Any = opset18
BOOL, INT32, INT64 = ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64


class Builder:
    """Makes nodes that the exporter does not record, as for a loop's body: `body.Add(x, 1)`."""

    def __init__(self) -> None:
        self.tape = ir.tape.Tape()

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        def add(*inputs: ir.Value | int | list[int], **attributes: Any) -> ir.Value:
            values = [
                x if isinstance(x, ir.Value) else self.Constant(value=ir.tensor(x, INT64))
                for x in inputs
            ]
            return self.tape.op(op_type, values, attributes)

        return add


def dtype_of(x: ir.Value | float) -> ir.DataType:
    dtype = x.dtype if isinstance(x, ir.Value) else ir.tensor(np.array(x)).dtype
    assert dtype is not None
    return dtype


def typed(x: Any, dtype: ir.DataType | None, shape: Iterable[Any] | None = None) -> Any:
    x.dtype, x.shape = dtype, None if shape is None else ir.Shape(shape)
    return x


def cast(x: ir.Value, dtype: ir.DataType) -> Any:
    return x if x.dtype == dtype else typed(op.Cast(x, to=dtype), dtype, x.shape)


def number(x: float, dtype: ir.DataType | None) -> Any:
    return typed(op.Constant(value=ir.tensor(x, dtype)), dtype, ())


def widened(*operands: ir.Value | float) -> list[Any]:
    """The operands in one dtype that holds them all, and that onnxruntime sorts and compares."""
    floats = [x for x in operands if dtype_of(x).is_floating_point()]
    is_double = any(isinstance(x, ir.Value) and x.dtype == ir.DataType.DOUBLE for x in operands)
    dtype = INT64 if not floats else ir.DataType.DOUBLE if is_double else ir.DataType.FLOAT
    return [cast(x, dtype) if isinstance(x, ir.Value) else number(x, dtype) for x in operands]


def shape_of(x: ir.Value | float) -> Sequence[int | ir.SymbolicDim]:
    return tuple(x.shape or ()) if isinstance(x, ir.Value) else ()


def length_of(x: ir.Value, axis: int) -> Any:
    return op.Gather(op.Shape(x), axis)


def along(line: ir.Value, axis: int, rank: int) -> Any:
    """A 1-D tensor, laid along one axis of `rank`."""
    return op.Reshape(line, [-1 if other == axis % rank else 1 for other in range(rank)])
