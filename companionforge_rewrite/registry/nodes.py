"""Building and checking onnx-ir nodes against the declarations."""

from collections.abc import Sequence

import onnx_ir as ir

from companionforge_rewrite.errors import ContractError
from companionforge_rewrite.graphs import bodies
from companionforge_rewrite.registry.catalogue import check_import, lookup
from companionforge_rewrite.registry.spec import (
    DOMAIN,
    PLUGIN_ATTRIBUTES,
    VERSION,
    Attributes,
    Form,
    Op,
    TensorType,
)


def _type_of(value: ir.Value | None) -> TensorType:
    if value is None:
        raise ContractError("an input is empty, and none is optional")
    if value.shape is None:
        return TensorType(value.dtype, None)
    return TensorType(value.dtype, [d if isinstance(d, int) else d.value for d in value.shape])


def build_node(
    op: Op, form_name: str, inputs: Sequence[ir.Value], given: Attributes, name: str | None = None
) -> ir.Node:
    """Make a checked node with typed outputs. Defaults are written out, for plugins to read."""
    try:
        form, attributes = op.select({**given, "form": form_name})
        types = form.infer(attributes, [_type_of(value) for value in inputs])
    except ContractError as error:
        raise ContractError(f"{op.name}: {error}") from None
    present = {key: value for key, value in attributes.items() if value is not None}
    outputs = [ir.val(None, dtype, shape) for dtype, shape in types]
    return ir.node(
        op.name,
        inputs,
        {"form": form.name, **present, **PLUGIN_ATTRIBUTES},
        domain=op.domain,
        outputs=outputs,
        name=name,
    )


def form_of(node: ir.Node) -> tuple[Form, Attributes]:
    """A checked node's form, and its attributes with defaults filled in."""
    given = {name: attribute.value for name, attribute in node.attributes.items()}
    return lookup(node.domain, node.op_type).select(given)


def infer_node(node: ir.Node, version: int = VERSION) -> list[TensorType]:
    """Check a node against its op, and return the types of its outputs."""
    given = {name: attribute.value for name, attribute in node.attributes.items()}
    try:
        form, attributes = lookup(node.domain, node.op_type, version).select(given)
        if missing := sorted(PLUGIN_ATTRIBUTES.keys() - given.keys()):
            raise ContractError(f"the attribute {missing[0]} is missing")
        if len(node.outputs) != len(form.outputs):
            raise ContractError(f"it has {len(node.outputs)} outputs, not {len(form.outputs)}")
        return form.infer(attributes, [_type_of(v) for v in node.inputs])
    except ContractError as error:
        raise ContractError(f"{node.op_type} node {node.name or ''!r}: {error}") from None


def check_model(model: ir.Model) -> None:
    """Check every `com.companionforge` node, in subgraphs and functions too."""
    for graph in bodies(model):
        version = graph.opset_imports.get(DOMAIN)
        if version is not None:
            check_import(version)
        for node in graph.all_nodes():
            if node.domain != DOMAIN:
                continue
            if version is None:
                raise ContractError(f"the model has {node.op_type!r} but does not import {DOMAIN}")
            if any(attribute.is_ref() for attribute in node.attributes.values()):
                lookup(DOMAIN, node.op_type, version)  # its attributes come from each caller
            else:
                infer_node(node, version)
