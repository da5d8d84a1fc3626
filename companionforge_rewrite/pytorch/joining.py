"""Joining the paths through a module into one model, with an If or a check for each decision."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes import common as passes

from companionforge_rewrite import assertions
from companionforge_rewrite.engine.editing import Names
from companionforge_rewrite.graphs import ancestors, subgraphs
from companionforge_rewrite.pytorch.equal_values import EqualValues
from companionforge_rewrite.pytorch.paths import Path

Copies = ChainMap[ir.Value, ir.Value]  # a map for each graph, the innermost first
Outcome = tuple[ir.Value, bool]


@dataclass(frozen=True)
class _Check:
    outcome: Outcome
    requirement: str


@dataclass(frozen=True)
class _Leaf:
    outputs: tuple[ir.Value, ...]
    checks: tuple[_Check, ...]

    @property
    def needs(self) -> list[ir.Value]:
        return [*self.outputs, *(check.outcome[0] for check in self.checks)]


@dataclass(frozen=True)
class _Branch:
    """`earlier` is what Python had computed when it came to the condition."""

    condition: ir.Value
    earlier: tuple[ir.Value, ...]
    if_true: _Tree
    if_false: _Tree

    @property
    def checks(self) -> tuple[_Check, ...]:
        others = self.if_false.checks
        return tuple(check for check in self.if_true.checks if check in others)

    @property
    def needs(self) -> list[ir.Value]:
        return [self.condition, *self.if_true.needs, *self.if_false.needs]


_Tree = _Leaf | _Branch


def join(paths: Sequence[Path], names: Sequence[str]) -> ir.Model:
    """One model with these output names. It takes the paths' models apart."""
    model, graphs = paths[0].model, [path.model.graph for path in paths]
    imports = {domain: n for graph in graphs for domain, n in graph.opset_imports.items()}
    main = ir.Graph([], [], nodes=[], name=model.graph.name, opset_imports=imports)
    inputs = {value: ir.val(value.name, value.dtype, value.shape) for value in model.graph.inputs}
    main.inputs.extend(inputs.values())
    tree = _tree(paths, EqualValues(graphs if len(paths) > 1 else []), 0, frozenset())
    _Writer(main, graphs).write(tree, main, ChainMap(inputs), ())
    for slot, (output, name) in enumerate(zip(main.outputs, names, strict=True)):
        output.name, output.shape = name, _shape_of_output(paths, slot, name)
    model.graph = main
    _name_apart(model)
    return model


def _name_apart(model: ir.Model) -> None:
    """NameFixPass lets a subgraph share a name with a later value, which onnxruntime refuses."""
    main, names = model.graph, Names(model)
    made = (value for node in main.all_nodes() for value in node.outputs)
    given = (value for graph in model.graphs() for value in graph.inputs)
    weights = (value for graph in model.graphs() for value in graph.initializers.values())
    seen = set()
    for value in dict.fromkeys((*main.inputs, *main.outputs, *weights, *given, *made)):
        if value.name and value.name in seen:
            value.name = names.fresh(value.name)
        seen.add(value.name)
    passes.NameFixPass()(model)


def _tree(
    paths: Sequence[Path], equal: EqualValues, depth: int, known: frozenset[Outcome]
) -> _Tree:
    """Of paths that agree on `depth` decisions. The Ifs round them make some outcomes `known`."""
    first = paths[0]
    if len(paths) == 1:
        checks = [_Check((equal[holds], True), words) for words, holds in first.assumed.items()]
        for decision, condition in zip(first.decisions, first.conditions, strict=True):
            words = f"the test at {decision.place} is {decision.outcome}: it has no other path"
            checks.append(_Check((equal[condition], decision.outcome), words))
        needed = (check for check in checks if check.outcome not in known and _may_fail(check))
        return _Leaf(tuple(equal[value] for value in first.outputs), tuple(needed))
    while len({path.decisions[depth].outcome for path in paths}) == 1:
        depth += 1
    condition, sides = equal[first.conditions[depth]], []
    for outcome in (True, False):
        side = [path for path in paths if path.decisions[depth].outcome == outcome]
        sides.append(_tree(side, equal, depth + 1, known | {(condition, outcome)}))
    nodes, last = list(first.model.graph), first.conditions[depth].producer()
    earlier = [equal[v] for node in nodes[: nodes.index(last) if last else 0] for v in node.outputs]
    return sides[0] if sides[0] == sides[1] else _Branch(condition, tuple(earlier), *sides)


def _may_fail(check: _Check) -> bool:
    condition, outcome = check.outcome
    constant = ir.convenience.get_const_tensor(condition)
    return constant is None or bool(constant.numpy()) != outcome


def _shape_of_output(paths: Sequence[Path], slot: int, name: str) -> ir.Shape:
    shapes = [tuple(path.outputs[slot].shape or ()) for path in paths]
    of_inputs = [size for value in paths[0].model.graph.inputs for size in value.shape or ()]
    sizes: list[int | str | ir.SymbolicDim] = []
    for axis, size in enumerate(shapes[0]):
        is_shared = all(shape[axis : axis + 1] == (size,) for shape in shapes)
        is_meant_alike = len(paths) == 1 or isinstance(size, int) or size in of_inputs
        sizes.append(size if is_shared and is_meant_alike else f"{name}_axis_{axis}")
    return ir.Shape(sizes)


class _Writer:
    """Copies the nodes of the paths' `graphs` into `main` and its branches."""

    def __init__(self, main: ir.Graph, graphs: Sequence[ir.Graph]) -> None:
        self._main = main
        self._order = {node: n for n, node in enumerate(x for graph in graphs for x in graph)}
        # A size's name means something else on each path, and onnxruntime reuses buffers by it.
        self._keeps_names = len(graphs) == 1

    def write(self, tree: _Tree, graph: ir.Graph, copies: Copies, done: Sequence[_Check]) -> None:
        tape, checks = ir.tape.Tape(graph), [check for check in tree.checks if check not in done]
        flags = [check.outcome[0] for check in checks]
        if isinstance(tree, _Leaf):
            self._compute([*tree.outputs, *flags], graph, copies)
            outputs = [self._copy(value, copies) for value in tree.outputs]
        else:
            # All that ran before the decision stays outside the If, so that no layer is cut in two.
            needed = set(ancestors(tree.needs, lambda value: value not in copies))
            earlier = [value for value in tree.earlier if value.producer() in needed]
            self._compute([*earlier, tree.condition, *flags], graph, copies)
            bodies = {}
            for name, side in (("then_branch", tree.if_true), ("else_branch", tree.if_false)):
                bodies[name] = body = ir.Graph([], [], nodes=[], name=name)
                self.write(side, body, copies.new_child(), (*done, *checks))
            outputs = [ir.Value(type=value.type) for value in body.outputs]
            tape.op_multi_out("If", [self._copy(tree.condition, copies)], bodies, outputs=outputs)
        for value in outputs:
            is_own = value.producer() and value.graph is graph and value not in graph.outputs
            own = (
                value if is_own else tape.op("Identity", [value], output=ir.Value(type=value.type))
            )
            graph.outputs.append(own)
        required: dict[str, ir.Value] = {}
        for check in checks:
            flag = self._copy(check.outcome[0], copies)
            holds = flag if check.outcome[1] else tape.op("Not", [flag])
            others = required.get(check.requirement)
            required[check.requirement] = tape.op("And", [others, holds]) if others else holds
        assertions.require(graph, required)

    def _compute(self, values: Sequence[ir.Value], graph: ir.Graph, copies: Copies) -> None:
        """Add the nodes behind `values` that neither `graph` nor a graph round it has."""
        nodes = self._order.keys() & ancestors(values, lambda value: value not in copies)
        for node in sorted(nodes, key=self._order.__getitem__):
            attributes = [
                ir.AttrGraph(name, each.value.clone(allow_outer_scope_values=True))
                if each.type == ir.AttributeType.GRAPH
                else each
                for name, each in node.attributes.items()
            ]
            outputs = [self._twin(value) for value in node.outputs]
            copy = ir.Node(node.domain, node.op_type, node.inputs, attributes, outputs=outputs)
            copy.name = node.name
            copy.metadata_props.update(node.metadata_props)
            for reader in (copy, *(n for body in subgraphs(copy) for n in body.all_nodes())):
                for slot, value in enumerate(reader.inputs):
                    reader.replace_input_with(slot, value and self._copy(value, copies))
            graph.append(copy)
            for value, output in zip(node.outputs, outputs, strict=True):
                copies[value], output.name = output, value.name  # an omitted one stays nameless

    def _copy(self, value: ir.Value, copies: Copies) -> ir.Value:
        """Weights are copied on first use. A value of a Loop's body is its own copy."""
        if value not in copies and value.is_initializer():
            copies.maps[-1][value] = weight = self._twin(value)
            while weight.name in self._main.initializers:
                weight.name = f"{weight.name}_"
            weight.const_value = value.const_value
            self._main.register_initializer(weight)
        return copies.get(value, value)

    def _twin(self, value: ir.Value) -> ir.Value:
        shape = value.shape
        if shape is not None and not self._keeps_names:
            shape = ir.Shape([size if isinstance(size, int) else None for size in shape])
        return ir.Value(name=value.name, type=value.type, shape=shape)
