"""What translations ask of their operands. The exporter types only those that it passes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import opset18

op: Any = opset18
BOOL, INT32, INT64 = ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64
FLOAT16, FLOAT, DOUBLE = ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE

Operand = ir.Value | float
Axes = Sequence[int] | int | None

_EXACT = "exact"


class Builder:
    """Makes nodes that the exporter does not record, as for a loop's body: `body.Add(x, 1)`."""

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        def add(*inputs: ir.Value | int | list[int], **attributes: Any) -> ir.Value:
            values = [
                x if isinstance(x, ir.Value) else self.Constant(value=ir.tensor(x, INT64))
                for x in inputs
            ]
            self.nodes.append(ir.node(op_type, values, attributes))
            return self.nodes[-1].outputs[0]

        return add


def dtype_of(x: Operand) -> ir.DataType:
    dtype = x.dtype if isinstance(x, ir.Value) else ir.tensor(np.array(x)).dtype
    assert dtype is not None
    return dtype


def is_float(x: Operand) -> bool:
    return dtype_of(x).is_floating_point()


def typed(x: Any, dtype: ir.DataType | None, shape: Iterable[Any] | None = None) -> Any:
    x.dtype, x.shape = dtype, None if shape is None else ir.Shape(shape)
    return x


def number(x: float, dtype: ir.DataType | None) -> Any:
    return typed(op.Constant(value=ir.tensor(x, dtype)), dtype, ())


def rounded(x: Operand, dtype: ir.DataType) -> Any:
    """A Python number as a scalar of `dtype`, from which `exact` gets the number back."""
    source = x if isinstance(x, ir.Value) else number(x, dtype_of(x))
    result = typed(op.Cast(source, to=dtype), dtype, ())
    result.meta[_EXACT] = x
    return result


def exact(x: Operand) -> Any:
    return x.meta.get(_EXACT, x) if isinstance(x, ir.Value) else x


def cast(x: Operand, dtype: ir.DataType) -> Any:
    if not isinstance(x, ir.Value):
        return rounded(x, dtype)
    return x if x.dtype == dtype else typed(op.Cast(x, to=dtype), dtype, x.shape)


def cast_from(x: ir.Value) -> ir.Value:
    """What `x` was before it was widened from a mask or from integers."""
    while x.dtype != BOOL and (node := x.producer()) and node.op_type in ("Cast", "Identity"):
        source = node.inputs[0]
        if source is None or source.dtype is None or source.dtype.is_floating_point():
            break
        if dtype_of(x).is_integer() and source.dtype.bitwidth > dtype_of(x).bitwidth:
            break
        x = source
    return x


def as_asked(x: ir.Value, dtype: int | None) -> Any:
    """Apply an operator's `dtype` argument, for which the exporter gives -1 or None by default."""
    return x if dtype in (-1, None) else cast(x, ir.DataType(dtype))


def widened(*operands: Operand) -> list[Any]:
    """The operands in one dtype that holds them all, and that onnxruntime sorts and compares."""
    is_double = any(isinstance(x, ir.Value) and x.dtype == DOUBLE for x in operands)
    dtype = DOUBLE if is_double else FLOAT if any(map(is_float, operands)) else INT64
    return [cast(x, dtype) for x in operands]


def shape_of(x: Operand) -> Sequence[int | ir.SymbolicDim]:
    return tuple(x.shape or ()) if isinstance(x, ir.Value) else ()


def axes_of(x: ir.Value, dim: Axes) -> list[int]:
    """The axes that a reduction's `dim` names: all of them, if it is empty."""
    rank, given = len(shape_of(x)), [dim] if isinstance(dim, int) else dim
    return sorted(axis % rank for axis in given or range(rank)) if rank else []


def count_of(x: ir.Value, axes: Iterable[int]) -> float:
    """The number of elements along `axes`, or infinity if that varies."""
    sizes = [shape_of(x)[axis] for axis in axes]
    fixed = [size for size in sizes if isinstance(size, int)]
    return math.prod(fixed) if len(fixed) == len(sizes) else math.inf


def length_of(x: ir.Value, *axes: int) -> Any:
    """`count_of` at run time."""
    length = op.Gather(op.Shape(x), axes[0]) if axes else number(1, INT64)
    return typed(op.Mul(length, length_of(x, *axes[1:])) if axes[1:] else length, INT64, ())


def reshaped(x: ir.Value, sizes: Sequence[Any]) -> Any:
    """Without `allowzero`, a size of zero would stand for that of the input."""
    return op.Reshape(x, sizes, allowzero=True)


def flat(x: ir.Value) -> Any:
    count = count_of(x, axes_of(x, None))
    return typed(op.Reshape(x, [-1]), x.dtype, [None if count == math.inf else count])


def transposed(x: Any, order: Sequence[int]) -> Any:
    return x if list(order) == sorted(order) else op.Transpose(x, perm=list(order))


def along(line: ir.Value, axis: int, rank: int) -> Any:
    """A 1-D tensor, laid along one axis of `rank`."""
    return op.Reshape(line, [-1 if other == axis % rank else 1 for other in range(rank)])
