"""Layers that would search alike share the first one's result."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import Stage, any_node, registry, rule
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis.terms import Load

from .nodes import Fused, producer


def _search_of(facts: Facts, layer: Fused, own_attributes: Iterable[str]) -> Hashable:
    """Equal for two layers only if their indices are, and all that they do with them."""

    def contents(value: ir.Value) -> Hashable:
        axes = facts.axes(value)
        return value if axes is None else (facts.shape(value), facts.trace(Load(value, axes)))

    indices = (v for v in layer.inputs.values() if v.dtype not in registry.FLOATS)
    attributes = (item for item in layer.attributes.items() if item[0] not in own_attributes)
    return layer.node.graph, layer.form, *((v.dtype, contents(v)) for v in indices), *attributes


def _merges_rows(layer: Fused) -> bool:
    """Whether it makes one row of several with one key, which its indices cannot tell another."""
    repeats = layer.attributes.get("repeats")
    return repeats == "sum" or (repeats == "equal" and layer.attributes.get("last_digit") == "slot")


def _shared(out: ir.Value, switch: str, name: str, *more: Hashable) -> ir.Value | None:
    """`switch` makes a node give its result, which the indexed form takes as the input `name`."""
    layer, facts = Fused(producer(out)), Facts.of(out)
    if switch not in layer.attributes or _merges_rows(layer):
        return None
    indexed = registry.lookup(layer.node.domain, layer.node.op_type).form("indexed")
    search = _search_of(facts, layer, [switch, *(a.name for a in indexed.attributes)])
    first = facts.remember((search, *more), lambda: [layer.node])
    if first[0] is layer.node or layer.attributes[switch]:
        return None
    glue = Glue(facts)
    if len(first[0].outputs) == 1:
        old, first[0] = first[0], glue.successor(first[0], "", **{switch: 1})
        facts.offer(old.outputs[0], first[0].outputs[0], is_safe=True)
    return glue.successor(layer.node, "indexed", **{name: first[0].outputs[1]}).outputs[0]


@rule("share.neighbours", Stage.SHARE, any_node("SparseConv3D", registry.DOMAIN))
def neighbours(op: Any, out: ir.Value) -> ir.Value | None:
    """Convolutions with one kernel on the same voxels use one table of neighbours."""
    weight = Facts.of(out).shape(Fused(producer(out)).inputs["weight"])
    return None if weight is None else _shared(out, "keep_neighbours", "neighbours", weight[1:4])


@rule("share.windows", Stage.SHARE, any_node("SparseWindowAttention", registry.DOMAIN))
def windows(op: Any, out: ir.Value) -> ir.Value | None:
    """Attention layers with the same windows find them once."""
    return _shared(out, "keep_windows", "windows")


RULES = [neighbours, windows]
