"""The changes that wait until the whole graph is there, and its constants are known."""

from __future__ import annotations

import onnx_ir as ir

from companionforge_rewrite.pytorch.translations.halves import keep_rounding
from companionforge_rewrite.pytorch.translations.operands import Builder, is_float
from companionforge_rewrite.pytorch.translations.powers import exact_power
from companionforge_rewrite.pytorch.translations.races import ordered_scatter


def _product_with_a_column(new: Builder, node: ir.Node) -> ir.Value | None:
    """onnxruntime folds a Transpose into a MatMul, and then gets one with a vector wrong."""
    matrix, vector = node.inputs
    assert matrix is not None
    assert vector is not None
    if vector.shape is None or len(vector.shape) != 1 or not is_float(vector):
        return None
    return new.Squeeze(new.MatMul(matrix, new.Unsqueeze(vector, [1])), [-1])


_REPLACEMENTS = {
    ("", "MatMul", ""): _product_with_a_column,
    ("", "Pow", ""): exact_power,
    ("", "ScatterND", ""): ordered_scatter,
}


def mend(model: ir.Model) -> None:
    """Replace the nodes that onnxruntime would get wrong."""
    keep_rounding(model.graph)
    for node in list(model.graph.all_nodes()):
        replace, new = _REPLACEMENTS.get(node.op_identifier()), Builder()
        if replace is None or node.graph is None or (result := replace(new, node)) is None:
            continue
        for each in new.nodes:
            each.metadata_props.update(node.metadata_props)
        ir.convenience.replace_nodes_and_values(
            node.graph, node, [node], new.nodes, node.outputs, [result]
        )
