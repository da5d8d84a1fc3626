"""A copy of a model in which functions are inlined, and every value has its facts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from companionforge_rewrite import registry
from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis.constants import MAX_FOLDED
from companionforge_rewrite.analysis.operators.inferred import MAX_SHOWN
from companionforge_rewrite.analysis.operators.site import Tensor
from companionforge_rewrite.engine.functions import inline_all
from companionforge_rewrite.graphs import check_wiring, reads, subgraphs

_FUNCTION = "companionforge.function"
# These make much of little, so what they give is an activation even where it is constant.
_FILLS = ("ConstantOfShape", "Expand", "Range", "Tile", "RandomNormal", "RandomUniform")
_INDEX_TYPES = (*registry.INTEGERS, ir.DataType.BOOL)


class Survey:
    """`dims` binds sizes by the model's names for them, or as `tensor:axis`."""

    def __init__(self, model: ir.Model, dims: Mapping[str, int]) -> None:
        check_wiring(model.graph)
        self.original, self.model = model, model.clone()
        for function in self.model.functions.values():
            for node in function.all_nodes():
                node.metadata_props[_FUNCTION] = function.name
        if model.functions:
            inline_all(self.model)
        self.graph, self.dims = self.model.graph, dims
        self.opsets = {domain_of(d): version for d, version in self.graph.opset_imports.items()}
        self.nodes = list(self.graph.all_nodes())
        for node in self.nodes:
            node.domain = domain_of(node.domain)
        registry.check_model(self.model)
        self.inputs = [value for value in self.graph.inputs if not value.is_initializer()]
        self.input_dims = {
            name: None for value in self.inputs for name in self._open_dims(value) if name
        }
        self.declared: dict[ir.Value, ir.Shape | None] = {}  # as the model has them
        self.constants: set[ir.Value] = set()  # weights, and what a runtime folds into weights
        self.facts = Facts(self.graph)
        self.facts.opsets = self.opsets
        self._learn(self.graph, {})

    def _open_dims(self, value: ir.Value) -> Iterator[str | None]:
        """The name of each axis, or None where it is fixed."""
        for axis, dim in enumerate(value.shape or ()):
            if isinstance(dim, int) and dim >= 0:
                yield None
            else:
                yield dim_name(dim) or f"{value.name}:{axis}"

    def _bind(self, value: ir.Value) -> None:
        self.declared[value] = value.shape
        if value.shape is not None and self.dims:
            names = zip(self._open_dims(value), value.shape, strict=True)
            value.shape = ir.Shape(self.dims.get(name or "", dim) for name, dim in names)

    def _learn(self, graph: ir.Graph, starts: Mapping[ir.Value, ir.Value]) -> None:
        """`starts` has what the inputs of a loop's body are on its first turn."""
        facts = self.facts
        self.constants.update(graph.initializers.values())
        for value in dict.fromkeys((*graph.inputs, *graph.initializers.values())):
            self._bind(value)
            if value in starts and starts[value].dtype and facts.shape(starts[value]) is not None:
                facts.declare(value, Tensor(starts[value].dtype, facts.shape(starts[value])))
            elif not self._hide_weight(value, value.const_value):
                facts.add_input(value)
        for node in graph:
            for value in node.outputs:
                self._bind(value)
                value.const_value = None
            for body in subgraphs(node):
                pairs = zip(body.inputs[2:], node.inputs[2:], strict=False)
                self._learn(body, {a: b for a, b in pairs if b and node.op_type == "Loop"})
            if is_standard(node, "Constant") and (given := node.attributes.get("value")):
                self._hide_weight(node.outputs[0], given.as_tensor())
            facts.add_node(node)
            if self.constants.issuperset(reads(node)) and not is_standard(node, *_FILLS):
                self.constants.update(node.outputs)
            if is_standard(node, "Loop", "Scan"):
                self._learn_loop(node)

    def _hide_weight(self, value: ir.Value, tensor: ir.TensorProtocol | None) -> bool:
        """Describe a weight by its shape alone, so that the analysis cannot read it."""
        if tensor is None:
            return False
        is_absent = isinstance(tensor, ir.ExternalTensor) and not tensor.base_dir
        most = MAX_FOLDED if tensor.dtype in _INDEX_TYPES else MAX_SHOWN
        if tensor.size <= most and not is_absent:
            return False
        value.const_value = None
        self.facts.declare(value, Tensor(tensor.dtype, tuple(tensor.shape.numpy())))
        return True

    def _learn_loop(self, node: ir.Node) -> None:
        """A carried value keeps its shape if one turn does. The others are stacked."""
        facts, (body,) = self.facts, subgraphs(node)
        is_loop = node.op_type == "Loop"
        results = body.outputs[1:] if is_loop else body.outputs
        starts = itertools.chain(node.inputs[2:], itertools.repeat(None))
        for value, result, start in zip(node.outputs, results, starts, strict=False):
            if not isinstance(result.type, ir.TensorType):
                continue
            shape = facts.shape(result)
            if not is_loop:
                shape = facts.shape(value)
            elif shape is not None and start is None:
                shape = (facts.sizes.counted(node, node.graph, least=0), *shape)
            elif start is None or shape != facts.shape(start):
                shape = None
            facts.declare(value, Tensor(result.dtype, shape))


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def is_standard(node: ir.Node, *op_types: str) -> bool:
    return not node.domain and node.op_type in op_types


def dim_name(dim: int | ir.SymbolicDim) -> str | None:
    return None if isinstance(dim, int) or dim.value in ("", "?") else dim.value


def op_name(node: ir.Node) -> str:
    return f"{node.domain}::{node.op_type}" if domain_of(node.domain) else node.op_type


def node_name(node: ir.Node) -> str:
    """Its name, or else that of its first result."""
    return node.name or next((value.name for value in node.outputs if value.name), "")


def function_of(node: ir.Node) -> str:
    """The local function that a node of the survey came from, if any."""
    return node.metadata_props.get(_FUNCTION, "")
