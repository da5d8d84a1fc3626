"""Reading constant tensors as formulas, and folding operators that have no description."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from companionforge_rewrite.analysis.operators.inferred import standalone
from companionforge_rewrite.analysis.operators.site import DESCRIPTIONS
from companionforge_rewrite.analysis.terms import MAX_EXACT, Expr, Index, total
from companionforge_rewrite.analysis.transform import contents, number
from companionforge_rewrite.files import ComputedTensor, blocks
from companionforge_rewrite.limits import MAX_FOLDED

Array = npt.NDArray[Any]
Operands = Sequence[Array | None]

# Looking for even steps takes several copies of a tensor, in int64.
_MOST_STEPPED = 2**23
# onnxruntime works these out on doubles, and saturates.
_ON_DOUBLES = {"Einsum", "Pow", "ReduceMean", "ReduceProd", "ReduceSum"}
# Operators with no description, on which onnxruntime and onnx's reference are tested to agree.
FOLDED = {
    *("ArgMax", "ArgMin", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Ceil", "Clip", "Compress"),
    *("Cos", "CumSum", "DequantizeLinear", "EyeLike", "Gemm", "IsNaN", "OneHot", "Pow"),
    *("Reciprocal", "ReduceMean", "Round", "Sin", "Sum", "Trilu"),
}


def constant_value(tensor: ir.TensorProtocol) -> ir.Value:
    """A value that is in no graph."""
    return ir.Value(
        type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()), const_value=tensor
    )


def row_peaks(tensor: ir.TensorProtocol) -> Array:
    """The greatest magnitude in each row."""
    slabs = tensor.slabs() if isinstance(tensor, ComputedTensor) else [tensor.numpy()]
    return np.array([abs(row.astype(np.float32)).max(initial=0) for slab in slabs for row in slab])


def closed_form(value: ir.Value) -> Callable[[Index], Expr] | None:
    """A formula for a constant that is filled with one number or counts evenly, like a Range."""
    tensor = value.const_value
    if tensor is None or tensor.size == 0 or tensor.dtype == ir.DataType.STRING:
        return None
    if tensor.size <= MAX_FOLDED:
        parts = iter([contents(value)])
    else:
        parts = tensor.slabs() if isinstance(tensor, ComputedTensor) else blocks(tensor)
    head = next(parts)
    if head.dtype.kind == "c":
        return None
    first: Any = head.flat[0]
    if all((part == first).all() for part in itertools.chain([head], parts)):
        return lambda _: number(first)
    if head.dtype.kind not in "iu" or tensor.size > _MOST_STEPPED:
        return None
    array = contents(value)
    if array.max().item() - array.min().item() >= 2**62:
        return None
    steps: list[Any] = []
    for axis, size in enumerate(array.shape):
        differences = np.diff(array.astype(np.int64, copy=False), axis=axis)
        steps.append(differences.item(0) if size > 1 else 0)
        if (differences != steps[-1]).any():
            return None
    return lambda index: (
        number(first) + total(i * step for i, step in zip(index, steps, strict=True))
    )


def fold(node: ir.Node, inputs: Operands, opsets: Mapping[str, int]) -> list[Array] | None:
    """Work out a node on constants, unless a runtime might come to another result."""
    is_tested = node.op_type in FOLDED or ("", node.op_type) in DESCRIPTIONS
    first = inputs[0] if inputs else None
    if node.domain or not is_tested or first is None or not first.size:
        return None
    if node.op_type == "NonZero" and not first.ndim:
        return None
    outputs = _by_reference(node, inputs, opsets)
    if outputs and node.op_type in _ON_DOUBLES and first.dtype.kind in "iu":
        count = len(inputs) if node.op_type == "Einsum" else 1
        doubles = [*(np.asarray(x, np.float64) for x in inputs[:count]), *inputs[count:]]
        (rounded,) = _by_reference(node, doubles, opsets) or (np.nan,)
        is_small = max(abs(np.asarray(x)).sum() for x in (*doubles[:count], rounded)) < MAX_EXACT
        return outputs if is_small and np.array_equal(outputs[0], rounded) else None
    return outputs


def _by_reference(node: ir.Node, inputs: Operands, opsets: Mapping[str, int]) -> list[Array] | None:
    """Run one node on onnx's reference implementation, or return None if that cannot."""
    from onnx.reference import ReferenceEvaluator  # slow to import, and most models never need it

    proto = standalone(node)
    feeds = {name: array for name, array in zip(proto.input, inputs, strict=True) if name}
    try:
        with np.errstate(all="ignore"):
            outputs: Any = ReferenceEvaluator(proto, opsets=dict(opsets)).run(None, feeds)
    except Exception:  # it raises all kinds; the node then stays opaque, which is safe
        return None
    return list(outputs) if all(isinstance(o, np.ndarray | np.generic) for o in outputs) else None
