"""Cleaning up after PyTorch's exporter, without its optimiser, which changes numbers."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
import onnxscript.optimizer
from onnx_ir.passes import common as passes
from onnxscript.rewriter import RewriteRuleSet
from onnxscript.rewriter.rules import common

from companionforge_rewrite.pytorch.translations import mend

_SCOPES = "pkg.torch.onnx.name_scopes"


def _may_fold(node: ir.Node) -> bool | None:
    """Refuse the nodes that may make something large. None leaves it to the folder's own limits."""
    return False if node.op_type in ("ConstantOfShape", "Expand", "Pad", "Range", "Tile") else None


def _fold_empty_tensors(graph: ir.Graph) -> None:
    for node in list(graph):
        for value in node.outputs:
            shape, dtype = value.shape, value.dtype
            if shape is not None and dtype is not None and shape.is_static() and 0 in shape:
                empty = ir.tensor(np.zeros(shape.numpy(), dtype.numpy()))
                graph.insert_after(node, constant := ir.node("Constant", [], {"value": empty}))
                constant.outputs[0].type, constant.outputs[0].shape = value.type, shape
                value.replace_all_uses_with(constant.outputs[0], replace_graph_outputs=True)


def tidy(model: ir.Model) -> None:
    passes.InlinePass()(model)
    _fold_empty_tensors(model.graph)
    passes.NameFixPass()(model)
    onnxscript.optimizer.fold_constants(model, should_fold=_may_fold)
    RewriteRuleSet([common.collapse_slice_rule, common.no_op_transpose_rule]).apply_to_model(model)
    passes.IdentityEliminationPass()(model)
    mend(model)
    passes.RemoveUnusedNodesPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
    for weight in list(model.graph.initializers.values()):
        name = str(weight.name).removeprefix("module.")
        weight.name = weight.name if name in model.graph.initializers else name
    # The rest of the exporter's notes hold source code and the paths of its files.
    model.graph.metadata_props.clear()
    for node in model.graph.all_nodes():
        scopes = node.metadata_props.get(_SCOPES, "")
        node.metadata_props.clear()
        if scopes:
            node.metadata_props[_SCOPES] = scopes.replace("'module.", "'").replace("'module', ", "")
    passes.NameFixPass()(model)
