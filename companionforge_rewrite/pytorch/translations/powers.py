"""Powers of integers, which onnxruntime works out in doubles, and so rounds above 2**53."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from companionforge_rewrite.analysis.constants import fold
from companionforge_rewrite.pytorch.translations.loops import loop
from companionforge_rewrite.pytorch.translations.operands import (
    BOOL,
    INT64,
    Builder,
    Operand,
    cast,
    dtype_of,
    exact,
    is_float,
    number,
    op,
    typed,
    widened,
)

_IS_INTEGER = "is_integer_power"


def power(self: Operand, exponent: Operand) -> Any:
    """On integers this is a Pow for `exact_power` to replace, once constants are known."""
    tensor = self if isinstance(self, ir.Value) else exponent
    if not (is_float(self) or is_float(exponent)):
        result = typed(op.Pow(*widened(self, exponent)), INT64)
        result.producer().meta[_IS_INTEGER] = True
        return op.Cast(result, to=INT64 if dtype_of(tensor) == BOOL else dtype_of(tensor))
    wide = widened(self, exponent)
    root = exact(exponent)  # PyTorch takes these as square roots, which differ at -inf
    is_root = isinstance(root, float) and abs(root) == 0.5
    result = op.Pow(op.Sqrt(wide[0]), number(2 * root, wide[0].dtype)) if is_root else op.Pow(*wide)
    result = typed(result, wide[0].dtype)
    return cast(result, dtype_of(tensor)) if is_float(tensor) else result


def exact_power(new: Builder, node: ir.Node) -> ir.Value | None:
    """Square and multiply: written out for a constant exponent, so that fusion can read it."""
    if _IS_INTEGER not in node.meta:
        return None
    base, exponent = filter(None, node.inputs)
    given = _constant(exponent)
    if given is None or (given < 0).any():
        return _looped(new, base, exponent)
    if (known := _constant(base)) is not None:
        return new.Constant(value=ir.tensor(np.asarray(known**given)))
    result = new.Expand(np.ones_like(given).tolist(), new.Shape(base))
    for bit in range(int(given.max(initial=0)).bit_length()):
        base = new.Mul(base, base) if bit else base
        is_set = np.asarray(given >> bit & 1, bool)
        if is_set.any():
            factor = (
                base if is_set.all() else new.Where(new.Constant(value=ir.tensor(is_set)), base, 1)
            )
            result = new.Mul(result, factor)
    return result


def _looped(new: Builder, base: ir.Value, exponent: ir.Value) -> ir.Value:
    def step(body: Builder, result: ir.Value, square: ir.Value, rest: ir.Value) -> list[ir.Value]:
        result = body.Where(body.Equal(body.Mod(rest, 2), 1), body.Mul(result, square), result)
        rest = body.Div(rest, 2)
        going = body.Greater(body.ReduceMax(rest, keepdims=0), 0)
        return [going, result, body.Mul(square, square), rest]

    # To a negative power, PyTorch gives 0 for all but 1 and -1.
    start = new.Cast(new.Or(new.GreaterOrEqual(exponent, 0), new.Equal(new.Abs(base), 1)), to=INT64)
    state = [start, base, new.Abs(exponent)]
    new.nodes.append(loop(new.Cast(1, to=BOOL), state, [(INT64, None)] * 3, step))
    return new.nodes[-1].outputs[0]


def _constant(value: ir.Value) -> npt.NDArray[Any] | None:
    """The contents of a value such as `arange(3)`, which the exporter does not fold."""
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return tensor.numpy()
    if (
        (node := value.producer()) is None
        or node.op_type in ("If", "Loop")
        or "Random" in node.op_type
    ):
        return None
    inputs = []
    for operand in node.inputs:
        inputs.append(_constant(operand) if operand else None)
        if operand and inputs[-1] is None:
            return None
    outputs = fold(node, inputs, {"": node.version or op.version})
    return None if outputs is None else np.asarray(outputs[value.index() or 0])
