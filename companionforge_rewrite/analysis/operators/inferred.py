"""Types for the operators that have no description: from the registry, onnx or the model."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir

from companionforge_rewrite import registry
from companionforge_rewrite.analysis.operators import control_flow
from companionforge_rewrite.analysis.operators.site import Site, Tensor
from companionforge_rewrite.analysis.sizes import Sizes
from companionforge_rewrite.analysis.terms import Expr
from companionforge_rewrite.errors import ContractError
from companionforge_rewrite.graphs import subgraphs

if TYPE_CHECKING:
    from companionforge_rewrite.analysis.facts import Facts

# Inference reads the contents of inputs such as shapes and axes, never of weights.
MAX_SHOWN = 64
# Runtimes and onnx differ on the lengths that these give, for some operands.
_DISPUTED = ("NonZero", "Range", "Resize", "Slice", "Squeeze", "Upsample")


def infer(site: Site, opsets: dict[str, int]) -> list[Tensor]:
    node = site.node
    found: Sequence[Tensor | None]
    if node.domain == registry.DOMAIN:
        found = _from_registry(site)
    elif not node.domain and node.op_type in control_flow.RESULTS:
        found = control_flow.RESULTS[node.op_type](site)
    else:
        found = _from_onnx(site, opsets)
    return [
        tensor if tensor and tensor.shape is not None else declared(site.facts.sizes, value, tensor)
        for value, tensor in zip(node.outputs, found, strict=True)
    ]


def declared(sizes: Sizes, value: ir.Value, partial: Tensor | None = None) -> Tensor:
    """What the model itself says of a value."""
    dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
    if dtype is None or value.shape is None:
        return partial or Tensor(dtype, None)
    return Tensor(dtype, sizes.declared(value, value.shape))


def _from_registry(site: Site) -> list[Tensor | None]:
    """A fused node fails unless the axes that its form names alike have one size."""
    node, facts = site.node, site.facts
    try:
        types = registry.infer_node(node)
    except ContractError:  # it may stand in a branch that never runs
        return [None] * len(node.outputs)
    form, attributes = registry.form_of(node)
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
    inputs = {f"in{slot}": value for slot, value in enumerate(node.inputs) if value}
    if not (_is_plain(node) and all(isinstance(v.type, ir.TensorType) for v in inputs.values())):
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
    try:
        if (function := facts.functions.get(node.op_identifier())) is not None:
            result = _of_call(facts, function, standalone(node), types)
        elif schema := _schema(node.domain, node.op_type, opsets.get(node.domain, 0)):
            imports = [onnx.helper.make_opsetid(*opset) for opset in opsets.items()]
            result = onnx.shape_inference.infer_node_outputs(
                schema, standalone(node), types, contents, opset_imports=imports
            )
        else:
            return unknown
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return unknown  # it may stand in a branch that never runs

    agreed = 2 if _slides(node) else math.inf  # the batch and the channels

    def tensor(slot: int) -> Tensor | None:
        found = result.get(f"out{slot}", onnx.TypeProto()).tensor_type
        if not found.elem_type:
            return None
        shape = (
            (_size_of(dim, named) if axis < agreed else None)
            or facts.sizes.counted((node, slot, axis), node.graph)
            for axis, dim in enumerate(found.shape.dim)
        )
        return Tensor(
            ir.DataType(found.elem_type), tuple(shape) if found.HasField("shape") else None
        )

    return [tensor(slot) for slot in range(len(node.outputs))]


def _size_of(dim: onnx.TensorShapeProto.Dimension, named: dict[str, Expr]) -> Expr | None:
    """A 0 says nothing, as some of onnx's inference gives that for a size that it does not know."""
    return dim.dim_value if dim.dim_value > 0 else named.get(dim.dim_param)


def _slides(node: ir.Node) -> bool:
    """Whether it slides a window in a way for which runtimes count the places differently."""
    is_padded_for_it = node.attributes.get_string("auto_pad", "NOTSET") != "NOTSET"
    return is_padded_for_it or bool(node.attributes.get_int("ceil_mode"))


def _of_call(
    facts: Facts, function: ir.Function, call: onnx.NodeProto, types: dict[str, onnx.TypeProto]
) -> dict[str, onnx.TypeProto]:
    if any(node.op_type in _DISPUTED or _slides(node) or [*subgraphs(node)] for node in function):
        return {}
    proto = facts.remember(function, lambda: ir.serde.serialize_function(function))
    del proto.value_info[:]
    given = [types.get(name, onnx.TypeProto()) for name in call.input]
    found = onnx.shape_inference.infer_function_output_types(proto, given, call.attribute)
    return dict(zip(call.output, found, strict=False))


def _is_plain(node: ir.Node) -> bool:
    return not any(a.is_ref() for a in node.attributes.values()) and not [*subgraphs(node)]
