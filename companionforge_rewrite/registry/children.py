"""How a voxel is subdivided, for the forms that make children or rely on their order."""

import itertools
import math

import onnx_ir as ir

from companionforge_rewrite.errors import ContractError
from companionforge_rewrite.registry.coords import FACTOR
from companionforge_rewrite.registry.spec import Attribute, Attributes, Sizes


def child_count(attributes: Attributes) -> int:
    children = attributes["children"]
    return math.prod(attributes["factor"]) if children is None else len(children) // 3


def is_whole(attributes: Attributes) -> bool:
    """Whether every child is made, once."""
    children, factor = attributes["children"], attributes["factor"]
    if children is None:
        return True
    offsets = sorted(children[first : first + 3] for first in range(0, len(children), 3))
    return len(offsets) == math.prod(factor) and offsets == list(
        itertools.product(*map(range, factor))
    )


def check_children(attributes: Attributes, sizes: Sizes) -> None:
    children, count = attributes["children"], child_count(attributes)
    if children is not None and (not children or len(children) % 3):
        raise ContractError("attribute children takes three integers for each child")
    if sizes.get("children", count) != count:
        raise ContractError(f"keep has {sizes['children']} children, but the node has {count}")


CHILDREN = (
    FACTOR,
    Attribute(
        "children",
        ir.AttributeType.INTS,
        "The three offsets of one child after another. Omitted: all, with the last axis fastest.",
    ),
)
