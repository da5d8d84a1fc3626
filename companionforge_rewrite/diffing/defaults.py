"""Dropping the attributes that only repeat a default."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping

import onnx
import onnx_ir as ir

from companionforge_rewrite import registry
from companionforge_rewrite.diffing.outline import (
    OPERAND,
    OPSET,
    STANDARD_DOMAIN,
    Kind,
    Node,
    Outline,
)
from companionforge_rewrite.diffing.spelling import attribute_text, shape_in
from companionforge_rewrite.errors import ContractError

# ONNX gives these defaults in its prose alone, as most depend on a rank.
_ONES, _ZEROS = re.compile(r"\[1(,1)*\]"), re.compile(r"\[0(,0)*\]")
_WINDOW = {"strides": _ONES, "dilations": _ONES, "pads": _ZEROS, "output_padding": _ZEROS}
_KERNEL_OPERAND = {
    "Conv": 1,
    "ConvInteger": 1,
    "ConvTranspose": 1,
    "DeformConv": 1,
    "QLinearConv": 3,
}
_WINDOWED = {*_KERNEL_OPERAND, "AveragePool", "Col2Im", "LpPool", "MaxPool", "MaxUnpool"}


def drop_defaults(outline: Outline) -> None:
    functions = {n.op: n.attributes for n in outline.nodes if n.op and n.kind is Kind.PARAMETERS}
    for node in outline.nodes:
        if node.kind is not Kind.OP:
            continue
        if node.op in functions:
            node.defaults = functions[node.op]
        else:
            domain, _, name = node.op.rpartition("::")
            version = _versions(node, outline).get(OPSET + (domain or STANDARD_DOMAIN), "0")
            node.defaults = _declared(domain, name, int(version), node.attributes.get("form"))
        node.attributes = {
            name: text
            for name, text in node.attributes.items()
            if text == "graph"
            or not (text == node.defaults.get(name) or _implied(node, name, text))
        }


def _versions(node: Node, outline: Outline) -> Mapping[str, str]:
    while (scope := node.scope) is not None:
        node = scope
    return node.attributes if node.is_function_end else outline.versions


@functools.lru_cache(maxsize=4096)
def _declared(domain: str, name: str, version: int, form: str | None) -> dict[str, str]:
    if not domain and version > onnx.defs.onnx_opset_version():
        return {}  # an opset that is yet to come may have other defaults
    try:
        if domain == registry.DOMAIN:
            declared = registry.lookup(domain, name, version).form(form and form[1:-1]).attributes
            defaults = [ir.Attr(a.name, a.type, a.default) for a in declared]
        else:
            schema = onnx.defs.get_schema(name, version, domain)
            protos = (attribute.default_value for attribute in schema.attributes.values())
            defaults = [ir.serde.deserialize_attribute(proto) for proto in protos if proto.type]
    except (ContractError, onnx.defs.SchemaError, TypeError):  # the last for an absurd version
        return {}
    return {a.name: attribute_text(a) for a in defaults if a.value is not None}


def _implied(node: Node, name: str, text: str) -> bool:
    if node.op in _WINDOWED and name in _WINDOW:
        return bool(_WINDOW[name].fullmatch(text))
    if node.op in _KERNEL_OPERAND and name == "kernel_shape":
        kernel, _ = node.sources.get(f"{OPERAND}{_KERNEL_OPERAND[node.op]}", (node, 0))
        return kernel.kind is Kind.CONSTANT and text == _list_text(shape_in(kernel.op)[2:])
    if (node.op, name) == ("Transpose", "perm"):
        return text == _list_text(list(range(text.count(","), -1, -1)))
    return (node.op, name, text) == ("ConstantOfShape", "value", "float[1] 0.0")


def _list_text(numbers: list[int]) -> str:
    return attribute_text(ir.AttrInt64s("", numbers))
