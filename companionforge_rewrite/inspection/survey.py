"""A copy of a model in which functions are inlined, and every value has its facts."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from companionforge_rewrite import files, registry
from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis.operators.inferred import MAX_SHOWN
from companionforge_rewrite.analysis.operators.site import Tensor
from companionforge_rewrite.engine.functions import inline
from companionforge_rewrite.graphs import check_wiring, reads, subgraphs
from companionforge_rewrite.limits import MAX_FOLDED

_FUNCTION = "companionforge.function"
# These make much of little, so what they give is an activation even where it is constant.
_FILLS = ("ConstantOfShape", "Expand", "Range", "Tile", "RandomNormal", "RandomUniform")
_INDEX_TYPES = (*registry.INTEGERS, ir.DataType.BOOL)


class Survey:
    """`dims` binds sizes by the model's names for them, or as `tensor:axis`."""

    def __init__(self, model: ir.Model, dims: Mapping[str, int]) -> None:
        check_wiring(model.graph)
        self.original, self.model = model, model.clone()
        files.drop_alias(self.model)
        if model.functions:
            _inline(self.model)
        self.graph, self.dims = self.model.graph, dims
        self.opsets = dict(self.graph.opset_imports)
        self.nodes = list(self.graph.all_nodes())
        registry.check_model(self.model)
        self.inputs = [value for value in self.graph.inputs if not value.is_initializer()]
        names = (name for value in self.inputs for name in self._open_dims(value) if name)
        self.input_dims = dict.fromkeys(names)
        self._bound = {name: dims[name] for name in self.input_dims if name in dims}
        self._solve_formulas()
        self.declared: dict[ir.Value, ir.Shape | None] = {}  # as the model has them
        self.constants: set[ir.Value] = set()  # weights, and what a runtime folds into weights
        self.facts = Facts(self.graph)
        self._learn(self.graph, {})

    def _open_dims(self, value: ir.Value) -> Iterator[str | None]:
        """The name of each axis, or None where it is fixed."""
        for axis, dim in enumerate(value.shape or ()):
            if isinstance(dim, int) and dim >= 0:
                yield None
            else:
                yield dim_name(dim) or f"{value.name}:{axis}"

    def _solve_formulas(self) -> None:
        """Bind the sizes of inputs that are written in terms of others, such as `8*n`."""
        for name in [name for name in self.input_dims if not name.isidentifier()]:
            with contextlib.suppress(ValueError):  # it is a plain name after all
                formula = ir.SymbolicDim(name)
                if formula.free_symbols() <= self.input_dims.keys() - {name}:
                    del self.input_dims[name]
                    if isinstance(size := formula.evaluate(self.dims), int):
                        self._bound[name] = max(size, 0)

    def _bind(self, value: ir.Value) -> None:
        self.declared[value] = value.shape
        if value.shape is not None and self._bound:
            names = zip(self._open_dims(value), value.shape, strict=True)
            value.shape = ir.Shape(self._bound.get(name or "", dim) for name, dim in names)

    def _learn(self, graph: ir.Graph, starts: Mapping[ir.Value, ir.Value]) -> None:
        """`starts` has what the inputs of a loop's body are on its first turn."""
        facts = self.facts
        self.constants.update(graph.initializers.values())
        for value in dict.fromkeys((*graph.inputs, *graph.initializers.values())):
            self._bind(value)
            if value in starts and starts[value].dtype and facts.shape(starts[value]) is not None:
                facts.declare(value, Tensor(starts[value].dtype, facts.shape(starts[value])))
            else:
                self._learn_given(value, value.const_value)
        for node in graph:
            for value in node.outputs:
                self._bind(value)
                value.const_value = None
            for body in subgraphs(node):
                pairs = zip(body.inputs[2:], node.inputs[2:], strict=False)
                self._learn(body, {a: b for a, b in pairs if b and node.op_type == "Loop"})
            if is_standard(node, "Constant") and (given := node.attributes.get("value")):
                self._learn_given(node.outputs[0], given.as_tensor())
            elif is_standard(node, "NonZero") and node.inputs[0]:
                self._learn_non_zero(node, node.inputs[0])
            elif gathered := gathered_by_loop(node):
                self._learn_gathered(node, gathered[1])
            facts.add_node(node)
            if self.constants.issuperset(reads(node)) and not is_standard(node, *_FILLS):
                self.constants.update(node.outputs)
            if is_standard(node, "Loop", "Scan"):
                self._learn_loop(node)
            elif is_standard(node, "If") and len(taken := self.bodies(node)) == 1:
                for value, result in zip(node.outputs, taken[0].outputs, strict=True):
                    if isinstance(result.type, ir.TensorType):
                        facts.declare(value, Tensor(result.dtype, facts.shape(result)))

    def bodies(self, node: ir.Node) -> list[ir.Graph]:
        """The subgraphs that can run. Exporters leave branches that shapes alone decide."""
        condition = node.inputs[0] if is_standard(node, "If") else None
        if condition and (holds := self.facts.constant(condition, 1)) is not None:
            return [node.attributes["then_branch" if holds.all() else "else_branch"].as_graph()]
        return list(subgraphs(node))

    def _learn_given(self, value: ir.Value, tensor: ir.TensorProtocol | None) -> None:
        """A weight is described by its shape alone, so that the analysis cannot read it."""
        if tensor is None or _is_readable(tensor):
            value.const_value = tensor
            self.facts.add_input(value)
        else:
            value.const_value = None
            self.facts.declare(value, Tensor(tensor.dtype, tuple(tensor.shape.numpy())))

    def _learn_non_zero(self, node: ir.Node, mask: ir.Value) -> None:
        """The analysis would trace each mask to its sources, which is quadratic over a chain."""
        if (shape := self.facts.shape(mask)) and not self.facts.is_static(mask):
            count = self.facts.sizes.counted((mask, node.graph), node.graph)
            self.facts.declare(node.outputs[0], Tensor(ir.DataType.INT64, (len(shape), count)))

    def _learn_gathered(self, node: ir.Node, piece: ir.Value) -> None:
        if shape := list(self.facts.shape(piece) or ()):
            axis = node.attributes.get_int("axis", 0) % len(shape)
            shape[axis] = self.facts.sizes.counted(node, node.graph)
            self.facts.declare(node.outputs[0], Tensor(piece.dtype, tuple(shape)))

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
                shape = (facts.sizes.counted(node, node.graph), *shape)
            elif start is None or shape != facts.shape(start):
                shape = None
            facts.declare(value, Tensor(result.dtype, shape))


def _inline(model: ir.Model) -> None:
    """Put each function's nodes in place of its calls, named as in `function#call/node`."""
    calls: Counter[ir.Function] = Counter()
    for function in model.functions.values():
        for node in function.all_nodes():
            node.metadata_props[_FUNCTION], node.name = function.name, node_name(node)

    def prefix(function: ir.Function) -> str:
        calls[function] += 1
        return f"{function.name}#{calls[function]}/"

    inline(model, prefix=prefix)


def gathered_by_loop(node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """The most turns and each one's piece, if a node joins what a loop has appended to a list.

    TorchScript exports `repeat_interleave` so.
    """
    if not is_standard(node, "ConcatFromSequence") or node.attributes.get_int("new_axis"):
        return None
    loop = _producer(node.inputs[0], "Loop")
    if loop is None or len(loop.inputs) != 3 or not _producer(loop.inputs[2], "SequenceEmpty"):
        return None
    (body,) = subgraphs(loop)
    append = _producer(body.outputs[1], "SequenceInsert")
    if append is None or append.inputs[0] is not body.inputs[2]:
        return None
    turns, piece = loop.inputs[0], append.inputs[1]
    return (turns, piece) if turns and piece else None


def _producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = value.producer() if value else None
    return node if node and is_standard(node, op_type) else None


def _is_readable(tensor: ir.TensorProtocol) -> bool:
    """Whether it may hold shapes, axes or a table of indices, and is at hand."""
    is_absent = isinstance(tensor, ir.ExternalTensor) and not tensor.base_dir
    most = MAX_FOLDED if tensor.dtype in _INDEX_TYPES else MAX_SHOWN
    return tensor.size <= most and not is_absent


def is_standard(node: ir.Node, *op_types: str) -> bool:
    return not node.domain and node.op_type in op_types


def dim_name(dim: int | ir.SymbolicDim) -> str | None:
    return None if isinstance(dim, int) or dim.value in ("", "?") else dim.value


def op_name(node: ir.Node) -> str:
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def node_name(node: ir.Node) -> str:
    """Its name, or else that of its first result."""
    return node.name or next((value.name for value in node.outputs if value.name), "")


def function_of(node: ir.Node) -> str:
    """The local function that a node of the survey came from, if any."""
    return node.metadata_props.get(_FUNCTION, "")
