"""The time that `optimize` takes on ever longer chains of the demo's block."""

from __future__ import annotations

import time
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

import companionforge_rewrite as cf

BLOCK = Path(__file__).parents[1] / "testdata" / "demo" / "block.onnx"


def chain(length: int, path: Path = BLOCK) -> ir.Model:
    """Blocks one after another, each with a lookup and a mask of its own."""
    model = ir.load(path)
    graph, block = model.graph, model.graph.clone()
    for _ in range(length - 1):
        values = dict(zip(block.inputs, (graph.outputs[0], graph.inputs[1]), strict=True))
        values |= {value: graph.initializers[name] for name, value in block.initializers.items()}
        for node in block:
            inputs = [values.get(value) for value in node.inputs]
            copy = ir.node(node.op_type, inputs, node.attributes, num_outputs=len(node.outputs))
            graph.append(copy)
            values.update(zip(node.outputs, copy.outputs, strict=True))
        graph.outputs[0] = last = values[block.outputs[0]]
        last.type, last.shape = block.outputs[0].type, block.outputs[0].shape
    NameFixPass()(model)
    return model


def main() -> None:
    print("| nodes | layers fused | seconds | µs a node |\n" + "|---" * 4 + "|")
    for length in (6, 60, 600):
        model = chain(length)
        start = time.perf_counter()
        report = cf.optimize(model)
        seconds, nodes = time.perf_counter() - start, report.nodes_before
        print(f"| {nodes} | {len(report.layers)} | {seconds:.1f} | {1e6 * seconds / nodes:.0f} |")


if __name__ == "__main__":
    main()
