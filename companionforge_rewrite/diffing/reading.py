"""The outline of a model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import numpy as np
import onnx_ir as ir

from companionforge_rewrite.diffing import spelling
from companionforge_rewrite.diffing.outline import (
    GRAPH,
    OPERAND,
    OPSET,
    SCOPE,
    Kind,
    Node,
    Outline,
    Port,
)
from companionforge_rewrite.errors import ModelError
from companionforge_rewrite.files import SparseTensor
from companionforge_rewrite.limits import MAX_DENSIFIED

_CONSTANT_DTYPES = {"value_float": np.float32, "value_int": np.int64, "value_string": object}


def outline_of(model: ir.Model) -> Outline:
    """Flatten a model. Its nodes may be in any order, and stay so."""
    if repeated := model.meta.get("defined twice"):
        raise ModelError(f"it is malformed: it defines {repeated} twice")
    reader = _Reader()
    graph = model.graph
    reader.add_main(graph, model.meta.get("interface") or [*graph.inputs, *graph.outputs])
    for function in model.functions.values():
        reader.add_function(function)
    versions = {"IR version": str(model.ir_version), **_opsets(model.opset_imports)}
    return Outline(versions, reader.connect())


def _opsets(imports: Mapping[str, int]) -> dict[str, str]:
    return {OPSET + spelling.domain_text(name): str(version) for name, version in imports.items()}


def _constant_of(node: ir.Node) -> ir.TensorProtocol | None:
    if (node.op_type, node.domain, len(node.attributes)) != ("Constant", "", 1) or node.inputs:
        return None
    (attribute,) = node.attributes.values()
    if attribute.is_ref() or len(node.outputs) != 1:
        return None
    if attribute.name in ("value", "sparse_value") and attribute.type == ir.AttributeType.TENSOR:
        return cast(ir.TensorProtocol, attribute.value)  # as_tensor's check is slow
    if (dtype := _CONSTANT_DTYPES.get(attribute.name.removesuffix("s"))) is None:
        return None
    values = np.array(attribute.value, dtype)
    if dtype is not object:
        return ir.Tensor(values)
    strings = [item.encode() if isinstance(item, str) else item for item in values.flat]
    return ir.StringTensor(strings, shape=ir.Shape(values.shape))


def _types(word: str, values: Iterable[ir.Value]) -> dict[str, str]:
    """A subgraph's declarations. The names of its dimensions are internal."""
    return {
        f"{word} {number}": spelling.type_text(value.type, value.shape, names=False)
        for number, value in enumerate(values)
    }


class _Reader:
    def __init__(self) -> None:
        self._operands: dict[Node, Sequence[ir.Value | None]] = {}
        self._ports: dict[ir.Value, Port] = {}

    def add_main(self, graph: ir.Graph, declarations: Sequence[ir.Value]) -> None:
        self._add_nodes(graph, None)
        types = ({"type": spelling.type_text(value.type, value.shape)} for value in declarations)
        for value in graph.inputs:
            node = Node(Kind.INPUT, value.name or "", next(types))
            if value in self._ports:  # an initializer, which is then only a default
                node.sources[f"{OPERAND}0"] = self._ports[value]
            self._add(node, results=[value])
        for value in graph.outputs:
            self._add(Node(Kind.OUTPUT, value.name or "", next(types)), operands=[value])

    def add_function(self, function: ir.Function) -> None:
        start = Node(Kind.PARAMETERS, spelling.op_text(*function.identifier()))
        self._add_attributes(start, function.attributes.values(), None)
        start.attributes |= _opsets(function.opset_imports)
        self._add_body(function.graph, start, Node(Kind.RESULTS, start.op))

    def connect(self) -> list[Node]:
        for node, operands in self._operands.items():
            sources = {}
            for number, value in enumerate(operands):
                if value is None:
                    continue
                if value not in self._ports:
                    raise ModelError(f"{node} reads {value.name!r}, which nothing provides")
                sources[f"{OPERAND}{number}"] = self._ports[value]
            node.sources = sources | dict(sorted(node.sources.items()))
        return list(self._operands)

    def _add(
        self,
        node: Node,
        scope: Node | None = None,
        operands: Sequence[ir.Value | None] = (),
        results: Sequence[ir.Value] = (),
    ) -> None:
        self._operands[node] = operands
        if scope is not None:
            node.sources[SCOPE] = (scope, 0)
        for number, value in enumerate(results):
            self._ports[value] = (node, number)

    def _add_body(self, graph: ir.Graph, start: Node, end: Node) -> None:
        self._add_nodes(graph, start)
        start.outputs = tuple(range(len(graph.inputs)))
        for number, value in enumerate(graph.inputs):
            if value in self._ports:
                start.sources[f"{OPERAND}{number}"] = self._ports[value]
        self._add(start, results=graph.inputs)
        self._add(end, start, graph.outputs)

    def _add_nodes(self, graph: ir.Graph, scope: Node | None) -> None:
        for value in graph.initializers.values():
            if value.const_value is None:
                raise ModelError(f"the initializer {value.name!r} has no value")
            self._add_constant(value, value.const_value)
        for original in graph:
            results = original.outputs
            if (tensor := _constant_of(original)) is not None:
                self._add_constant(results[0], tensor)
                continue
            node = Node(Kind.OP, spelling.op_text(*original.op_identifier()))
            node.name = original.name or (results[0].name if results else None) or ""
            # Split counts its outputs, named or not.
            node.outputs = tuple(
                n for n, value in enumerate(results) if value.name != "" or node.op == "Split"
            )
            self._add_attributes(node, original.attributes.values(), scope)
            self._add(node, scope, original.inputs, results)

    def _add_constant(self, value: ir.Value, tensor: ir.TensorProtocol) -> None:
        """A constant has no scope: it means the same wherever it is stored."""
        try:
            text = spelling.tensor_text(tensor)
        except (ValueError, TypeError, IndexError, OSError) as error:
            raise ModelError(f"cannot read the tensor {value.name!r}: {error}") from error
        is_readable = not isinstance(tensor, SparseTensor) or tensor.size <= MAX_DENSIFIED
        node = Node(
            Kind.CONSTANT, text, name=value.name or "", tensor=tensor if is_readable else None
        )
        self._add(node, results=[value])

    def _add_attributes(
        self, node: Node, attributes: Iterable[ir.Attr], scope: Node | None
    ) -> None:
        for attribute in attributes:
            name = attribute.name
            try:
                node.attributes[name] = spelling.attribute_text(attribute)
            except (ValueError, TypeError, OSError) as error:
                raise ModelError(f"cannot read the attribute {name} of {node}: {error}") from error
            if attribute.value is None:
                continue
            if attribute.type == ir.AttributeType.GRAPH:
                node.sources[GRAPH + name] = self._add_subgraph(attribute.value, scope)
            elif attribute.type == ir.AttributeType.GRAPHS:
                for number, graph in enumerate(attribute.value):
                    node.sources[f"{GRAPH}{name}[{number}]"] = self._add_subgraph(graph, scope)

    def _add_subgraph(self, graph: ir.Graph, scope: Node | None) -> Port:
        start = Node(Kind.PARAMETERS, "", _types("input", graph.inputs))
        end = Node(Kind.RESULTS, "", _types("output", graph.outputs))
        if scope is not None:
            start.sources[SCOPE] = (scope, 0)
        self._add_body(graph, start, end)
        return end, 0
