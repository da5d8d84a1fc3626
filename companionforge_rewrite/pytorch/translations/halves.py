"""Rounding to float16 where it decides a cell.

onnxruntime works on float16 in float32, and leaves out the rounding between two operators. That
is only more exact, until a floor follows.
"""

from __future__ import annotations

import onnx_ir as ir

from companionforge_rewrite.graphs import ancestors
from companionforge_rewrite.pytorch.translations.operands import FLOAT16, Builder

_STEPS = ("Ceil", "Floor", "Mod", "Round")
_ROUNDING = ("Add", "Cast", "Div", "Mul", "Pow", "Reciprocal", "Sqrt", "Sub")
_MOVING = (
    "Abs",
    "Clip",
    "Concat",
    "Expand",
    "Gather",
    "GatherND",
    "Max",
    "Min",
    "Neg",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
    "Where",
)


def _is_step(node: ir.Node) -> bool:
    to = node.attributes.get_int("to") if node.op_type == "Cast" else None
    return node.op_type in _STEPS or (to is not None and ir.DataType(to).is_integer())


def _is_arithmetic(value: ir.Value) -> bool:
    node, is_float = value.producer(), value.dtype is None or value.dtype.is_floating_point()
    return is_float and node is not None and node.op_type in _ROUNDING + _MOVING


def keep_rounding(graph: ir.Graph) -> None:
    """Store each float16 on the way to a step. It takes two operators that have float16 kernels."""
    stepped = [node.inputs[0] for node in graph.all_nodes() if _is_step(node)]
    for node in ancestors([x for x in stepped if x], _is_arithmetic):
        value, new = node.outputs[0], Builder()
        if node.op_type in _ROUNDING and value.dtype == FLOAT16 and node.graph is not None:
            uses, shape = list(value.uses()), new.Shape(value)
            stored = new.Expand(new.Reshape(value, shape, allowzero=1), shape)
            node.graph.insert_after(node, new.nodes)
            for user, slot in uses:
                user.replace_input_with(slot, stored)
