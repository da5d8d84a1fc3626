"""Types for the operators that have no description: from the registry, onnx or the model."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from companionforge_rewrite import registry
from companionforge_rewrite.analysis.operators.site import Site, Tensor
from companionforge_rewrite.analysis.sizes import Sizes
from companionforge_rewrite.analysis.terms import Expr
from companionforge_rewrite.errors import ContractError

# Inference reads the contents of inputs such as shapes and axes, never of weights.
MAX_SHOWN = 64


def infer(site: Site, opsets: dict[str, int]) -> list[Tensor]:
    node = site.node
    found: Sequence[Tensor | None]
    if node.domain == registry.DOMAIN:
        found = _from_registry(site)
    else:
        found = _from_branches(site) if node.op_type == "If" else _from_onnx(site, opsets)
    return [
        tensor if tensor and tensor.shape is not None else declared(site.facts.sizes, value, tensor)
        for value, tensor in zip(node.outputs, found, strict=True)
    ]


def declared(sizes: Sizes, value: ir.Value, partial: Tensor | None = None) -> Tensor:
    """What the model itself says of a value."""
    dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
    if dtype is None or value.shape is None:
        return partial or Tensor(dtype, None)
    shape = (sizes.declared(value, axis, dim) for axis, dim in enumerate(value.shape))
    return Tensor(dtype, tuple(shape))


def _from_registry(site: Site) -> list[Tensor | None]:
    """A fused node fails unless the axes that its form names alike have one size."""
    node, facts = site.node, site.facts
    try:
        types = registry.infer_node(node)
    except ContractError:  # it may stand in a branch that never runs
        return [None] * len(node.outputs)
    form, attributes = registry.form_of(node)
    # A node that a rule is only trying out must teach nothing about sizes.
    is_placed = node.graph is not None
    axes: dict[str, Any] = {}
    for operand, value in zip(form.inputs, node.inputs, strict=True):
        for axis, size in zip(operand.axes, (value and facts.shape(value)) or (), strict=False):
            first = axes.setdefault(axis, size)
            axes[axis] = site.same(first, size) if is_placed else first
    if is_placed and form.derive:
        axes |= form.derive(attributes, axes)

    def size_of(axis: str, dim: object) -> Expr:
        if isinstance(dim, int):
            return dim
        return axes[axis] if axis in axes else facts.sizes.counted((node, axis), node.graph)

    return [
        Tensor(dtype, tuple(map(size_of, operand.axes, shape or ())))
        for operand, (dtype, shape) in zip(form.outputs, types, strict=True)
    ]


def _from_branches(site: Site) -> list[Tensor | None]:
    facts, graph = site.facts, site.node.graph
    branches = (site.attribute(name).outputs for name in ("then_branch", "else_branch"))
    found: list[Tensor | None] = []
    for value, then, otherwise in zip(site.node.outputs, *branches, strict=True):
        first, second = facts.shape(then), facts.shape(otherwise)
        if first is None or second is None or len(first) != len(second):
            found.append(None)
            continue
        shape = (
            a if a == b else facts.sizes.counted((value, axis), graph)
            for axis, (a, b) in enumerate(zip(first, second, strict=True))
        )
        found.append(Tensor(then.dtype, tuple(shape)))
    return found


@functools.cache
def _schema(domain: str, op_type: str, version: int) -> onnx.defs.OpSchema | None:
    known = onnx.defs.has(op_type, version, domain)
    return onnx.defs.get_schema(op_type, version, domain) if known else None


def standalone(node: ir.Node) -> onnx.NodeProto:
    """The node with its inputs and outputs named by position."""
    return onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        input=[f"in{slot}" if value else "" for slot, value in enumerate(node.inputs)],
        output=[f"out{slot}" for slot in range(len(node.outputs))],
        attribute=map(ir.serde.serialize_attribute, node.attributes.values()),
    )


def _from_onnx(site: Site, opsets: dict[str, int]) -> Sequence[Tensor | None]:
    node, facts = site.node, site.facts
    unknown = [None] * len(node.outputs)
    schema = _schema(node.domain, node.op_type, opsets.get(node.domain, 0))
    inputs = {f"in{slot}": value for slot, value in enumerate(node.inputs) if value}
    plain = all(not a.is_ref() and a.type not in _NESTED for a in node.attributes.values())
    if not (schema and plain and all(isinstance(v.type, ir.TensorType) for v in inputs.values())):
        return unknown
    named: dict[str, Expr] = {}
    types, contents = {}, {}
    for name, value in inputs.items():
        shape = facts.shape(value)
        named |= {repr(size): size for size in shape or ()}
        dims = None if shape is None else [s if isinstance(s, int) else repr(s) for s in shape]
        types[name] = onnx.helper.make_tensor_type_proto(value.dtype, dims)  # type: ignore[arg-type]
        if (array := facts.constant(value, MAX_SHOWN)) is not None:
            contents[name] = onnx.numpy_helper.from_array(array)
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    try:
        result = onnx.shape_inference.infer_node_outputs(
            schema, standalone(node), types, contents, opset_imports=imports
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return unknown  # it may stand in a branch that never runs

    def tensor(slot: int) -> Tensor | None:
        found = result.get(f"out{slot}", onnx.TypeProto()).tensor_type
        if not found.elem_type:
            return None
        shape = (
            dim.dim_value
            if dim.HasField("dim_value")
            else named.get(dim.dim_param) or facts.sizes.counted((node, slot, axis), node.graph)
            for axis, dim in enumerate(found.shape.dim)
        )
        return Tensor(
            ir.DataType(found.elem_type), tuple(shape) if found.HasField("shape") else None
        )

    return [tensor(slot) for slot in range(len(node.outputs))]


_NESTED = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
