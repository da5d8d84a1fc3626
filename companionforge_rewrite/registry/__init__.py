"""The op contract. Schemas, inference, validation and builders all come from these declarations."""

from companionforge_rewrite.registry.catalogue import OPS, UNSTATED_VERSION, check_import, lookup
from companionforge_rewrite.registry.limits import limits_of
from companionforge_rewrite.registry.nodes import build_node, check_model, form_of, infer_node
from companionforge_rewrite.registry.schemas import register_schemas
from companionforge_rewrite.registry.spec import (
    DOMAIN,
    FLOATS,
    INT32_RANGE,
    INTEGERS,
    PLUGIN_ATTRIBUTES,
    PLUGIN_NAMESPACE,
    VERSION,
    Attribute,
    Form,
    Op,
    Operand,
    TensorType,
)

__all__ = [
    "DOMAIN",
    "FLOATS",
    "INT32_RANGE",
    "INTEGERS",
    "OPS",
    "PLUGIN_ATTRIBUTES",
    "PLUGIN_NAMESPACE",
    "UNSTATED_VERSION",
    "VERSION",
    "Attribute",
    "Form",
    "Op",
    "Operand",
    "TensorType",
    "build_node",
    "check_import",
    "check_model",
    "form_of",
    "infer_node",
    "limits_of",
    "lookup",
]

register_schemas(OPS)
