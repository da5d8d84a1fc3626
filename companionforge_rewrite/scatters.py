"""ScatterND with a reduction, whose threads race in onnxruntime wherever an index repeats."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import onnx_ir as ir

from companionforge_rewrite.graphs import all_nodes, bodies

# Makes a standard node from an op type, inputs and attributes, and gives its output.
Make = Callable[..., ir.Value]

_FUNCTION = ("com.companionforge.session", "OrderedScatterND")


def reduces(node: ir.Node) -> bool:
    """Whether it is a ScatterND with a reduction, or one whose function's caller may give one."""
    if (node.domain, node.op_type) != ("", "ScatterND"):
        return False
    reduction = node.attributes.get("reduction")
    return reduction is not None and reduction.value != "none"


class Table(NamedTuple):
    """A scatter in two dimensions: each of `rows` goes to the cell that `parents` gives."""

    rows: ir.Value
    parents: ir.Value
    cells: ir.Value  # their number, as a scalar


def cell_numbers(make: Make, grid: ir.Value) -> ir.Value:
    """A tensor of the shape `grid` that counts up from zero.

    Gathering from it flattens indices as a scatter reads them: a negative one counts from the end
    of its own axis, and one out of range fails, where a sum of strides would reach another cell.
    """
    zero, one = (make("Constant", value_int=number) for number in (0, 1))
    numbers = make("Range", zero, make("ReduceProd", grid, keepdims=0), one)
    return make("Reshape", numbers, grid, allowzero=1)


def as_table(make: Make, data: ir.Value, indices: ir.Value, updates: ir.Value) -> Table:
    """The operands of a ScatterND as a table, with no knowledge of their ranks."""
    zero, one, rest, end = (make("Constant", value_ints=(n,)) for n in (0, 1, -1, 2**31))
    shape, depth = make("Shape", data), make("Shape", indices, start=-1)
    numbers = cell_numbers(make, make("Slice", shape, zero, depth))
    parents = make("Reshape", make("GatherND", numbers, indices), rest)
    width = make("ReduceProd", make("Concat", one, make("Slice", shape, depth, end), axis=0))
    extents = make("Concat", make("Shape", parents), width, axis=0)
    return Table(make("Reshape", updates, extents, allowzero=1), parents, make("Size", numbers))


def respell(model: ir.Model) -> bool:
    """Have ScatterElements, which does not race, do each one's work. Say if there was any."""
    nodes = list(filter(reduces, all_nodes(model)))
    if not nodes:
        return False
    for node in nodes:
        node.domain, node.op_type = _FUNCTION
    for graph in bodies(model):
        graph.opset_imports[_FUNCTION[0]] = 1
    function = _ordered_scatter(model.opset_imports.get("", 0))
    model.functions[function.identifier()] = function
    return True


def _ordered_scatter(opset: int) -> ir.Function:
    operands = data, indices, updates = [ir.val(name) for name in ("data", "indices", "updates")]
    graph = ir.Graph(operands, [], nodes=[], opset_imports={"": opset})

    def make(op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        graph.append(node := ir.node(op_type, inputs, attributes))
        return node.outputs[0]

    rows, parents, cells = as_table(make, data, indices, updates)
    first, second = (make("Constant", value_ints=(axis,)) for axis in (0, 1))
    extents = make("Concat", make("Unsqueeze", cells, first), make("Shape", rows, start=1), axis=0)
    base = make("Reshape", data, extents, allowzero=1)
    places = make("Expand", make("Unsqueeze", parents, second), make("Shape", rows))
    reduction = ir.RefAttr("reduction", "reduction", ir.AttributeType.STRING)
    result = make("ScatterElements", base, places, rows, reduction=reduction)
    graph.outputs.append(make("Reshape", result, make("Shape", data), allowzero=1))
    declared = ir.Attr("reduction", ir.AttributeType.STRING, None)
    return ir.Function(*_FUNCTION, graph=graph, attributes=[declared])
