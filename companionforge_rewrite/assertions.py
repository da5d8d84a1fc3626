"""Run-time checks in standard ops.

ONNX has no Assert. So a check is a Gather whose index is out of range where its condition is
false, and whose name is the message: a runtime quotes the name of the node that fails.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from companionforge_rewrite.errors import InputError

_MARK = "The model requires that "
_FAILURE = re.compile(rf"Name:'({_MARK}.*?)\.(?:_\d+)?' Status Message", re.DOTALL)


def require(graph: ir.Graph, conditions: Mapping[str, ir.Value]) -> None:
    """Make `graph` fail unless each boolean scalar holds. Its key completes "requires that".

    The outputs come to depend on the checks, so that no optimiser drops them. The caller names
    the new values, as by NameFixPass.
    """
    if not conditions:
        return
    tape = ir.tape.Tape()
    # onnxruntime starts with a node's newest input, so the checks go last in order to run first.
    outputs = dict.fromkeys(value for value in graph.outputs if _is_tensor(value))
    shapes = [tape.op("Shape", [value]) for value in outputs]
    table = tape.op("Constant", [], {"value": ir.tensor(np.zeros(1, np.int64))})
    zero = None
    for message, holds in reversed([*conditions.items()]):
        index = tape.op("Cast", [tape.op("Not", [holds])], {"to": ir.DataType.INT64})
        own = tape.op("Gather", [table, index], name=f"{_MARK}{message}.")
        zero = own if zero is None else tape.op("Add", [zero, own])
    checked = {}
    for value, shape in zip(outputs, shapes, strict=True):
        # A zero in the shape copies that axis, which is right as the ranks are equal.
        new = checked[value] = tape.op("Reshape", [value, tape.op("Add", [shape, zero])])
        new.type, new.shape = value.type, value.shape
        if value.producer() is not None:
            new.name, value.name = value.name, f"{value.name}_unchecked"
    graph.extend(tape.nodes)
    for slot, value in enumerate(graph.outputs):
        graph.outputs[slot] = checked.get(value, value)


def _is_tensor(value: ir.Value) -> bool:
    return value.type is None or isinstance(value.type, ir.TensorType)


def is_assertion(node: ir.Node) -> bool:
    """Whether a node is a Gather that can only give zero or fail, and so must not be folded."""
    if (node.domain, node.op_type, len(node.inputs)) != ("", "Gather", 2):
        return False
    data, index = node.inputs
    table, cast = data.const_value if data else None, index.producer() if index else None
    is_flag = cast is not None and cast.op_type == "Cast"
    return is_flag and table is not None and table.shape == (1,) and not table.numpy().any()


def failure_in(report: BaseException | str) -> InputError | None:
    """The failed check behind an error from onnxruntime, if there is one."""
    found = _FAILURE.search(str(report))
    return InputError(found[1][0].lower() + found[1][1:]) if found else None
