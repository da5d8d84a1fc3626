"""Parts of a fused model as tests of their own, in ONNX's test-data layout."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from companionforge_rewrite import files, registry
from companionforge_rewrite.errors import ModelError
from companionforge_rewrite.verification import feeds
from companionforge_rewrite.verification.models import Model, declaration, names
from companionforge_rewrite.verification.worker import Arrays

_MAX_NAME = 80


def check_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ModelError(f"cannot write vectors to {folder}: it is not a new or empty folder")


def save_nodes(fused: Model[Any], cases: Sequence[feeds.Case], folder: Path) -> list[str]:
    """Write a folder for each fused node, with a data set for each case. Return any caveat."""
    nodes = [node for node in fused.graph if node.domain == registry.DOMAIN]
    wanted = names(value for node in nodes for value in (*node.inputs, *node.outputs))
    for number, (_, feed) in enumerate(cases):
        known = feed | fused.compute([name for name in wanted if name not in feed], feed)
        for place, node in enumerate(nodes):
            # A node's name is anyone's text, and must not lead out of the folder.
            stem = re.sub(r"\W+", "_", node.name or node.op_type, flags=re.ASCII).strip("_")
            home = folder / f"{place:03}_{stem[-_MAX_NAME:]}"
            inputs, outputs = _operands(node, known)
            feeds.write_test_data(home, number, inputs, outputs)
            if number == 0:
                proto = ir.serde.serialize_node(node)
                proto.input[:], proto.output[:] = inputs, outputs
                _save(fused.model_of([proto]), inputs, outputs, fused, home)
    left = len(fused.fused_nodes) - len(nodes)
    return [f"no vectors for the {left} fused nodes in If or Loop bodies"] * bool(left)


def _operands(node: ir.Node, known: Arrays) -> tuple[Arrays, Arrays]:
    """By the names that the op's signature gives them."""
    form, _ = registry.form_of(node)
    inputs, outputs = (
        {operand.name: known[value.name] for operand, value in pairs if value and value.name}
        for pairs in (
            zip(form.inputs, node.inputs, strict=True),
            zip(form.outputs, node.outputs, strict=True),
        )
    )
    return inputs, {f"out_{n}" if n in inputs else n: array for n, array in outputs.items()}


def save_layer(fused: Model[Any], results: Sequence[str], known: Arrays, folder: Path) -> None:
    """Write the part of the model that makes `results`, with the `known` values round it."""
    model, inputs = fused.extract(results, known)
    outputs = {name: known[name] for name in results if name in known}  # but for sequences
    feeds.write_test_data(folder, 0, inputs, outputs)
    _save(model, inputs, outputs, fused, folder)


def _save(
    proto: onnx.ModelProto, inputs: Arrays, outputs: Arrays, source: Model[Any], folder: Path
) -> None:
    for declared, arrays in ((proto.graph.input, inputs), (proto.graph.output, outputs)):
        del declared[:]
        declared.extend(declaration(name, array) for name, array in arrays.items())
    files.restore(proto)
    model = files.from_proto(proto)
    for tensor in files.external_tensors(model):
        tensor.base_dir = source.folder
    files.save(model, folder / "model.onnx", external=False)
