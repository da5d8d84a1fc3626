"""Pairs of files, and faults to plant in the fused one."""

import numpy as np
import onnx
import onnx_ir as ir
import spellings as s
from building import TESTDATA

import companionforge_rewrite as cf


def pair(folder, model, fault=None):
    """The paths of a model, or of one in testdata/, and of the same fused."""
    if isinstance(model, str):
        original = TESTDATA / f"{model}.onnx"
    else:
        onnx.save(model, original := folder / "original.onnx")
    fused = folder / "fused.onnx"
    assert cf.optimize_file(original, fused).layers
    if fault:
        changed = ir.load(fused)
        fault(changed)
        ir.save(changed, fused)
    return original, fused


def fused_nodes(model, op_type):
    return [node for node in model.graph.all_nodes() if node.op_type == op_type]


def change_constant(value, change):
    value.const_value = ir.tensor(
        np.array(change(value.const_value.numpy().copy())), name=value.name
    )


def change_attribute(node, name, change):
    node.attributes[name] = ir.AttrInt64s(name, change(list(node.attributes[name].value)))


def wrong_weight(number=0):
    def one_element(weight):
        weight[1, 0, 1, 2, 1] += 0.05
        return weight

    return lambda m: change_constant(fused_nodes(m, "SparseConv3D")[number].inputs[1], one_element)


def wrong_tap_order(model):
    weight = fused_nodes(model, "SparseConv3D")[0].inputs[1]
    change_constant(weight, lambda w: w[:, ::-1, ::-1, ::-1])


def attention_model(window=(1, 4, 4, 4), shift=(0, 2, 2, 2)):
    g, feats, coords = s.start()
    same = s.same_window(g, coords, window, shift)
    return g.model(s.attend(g, feats, lambda scores: g.Where(same, scores, -np.inf)))


def wrong_shift(model):
    (node,) = fused_nodes(model, "SparseWindowAttention")
    change_attribute(node, "shift", lambda shift: [*shift[:2], shift[2] + 1])


def wrong_winding(model):
    (node,) = fused_nodes(model, "MeshTopologyExtract")
    change_attribute(node, "splits", lambda splits: splits[::-1])


def set_attribute(op_type, name, value, number=0):
    def fault(model):
        fused_nodes(model, op_type)[number].attributes.add(
            ir.convenience.convert_attribute(name, value)
        )

    return fault


def rename(model, stem="other"):
    """Give every node and inner value another name, by its place."""
    kept = {*model.graph.inputs, *model.graph.outputs}
    for number, node in enumerate(model.graph.all_nodes()):
        node.name = f"{stem} node {number}"
        for slot, value in enumerate(node.outputs):
            value.name = value.name if value in kept else f"{stem} {number}.{slot}"
