"""The time that `diff` takes on ever larger graphs, and its memory on gigabytes of weights."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from passes import chain

import companionforge_rewrite as cf

WEIGHT_SHAPE = (16384, 8192)  # 512 MiB of float32


def graphs(lengths: list[int]) -> None:
    print("| nodes | same, s | one early edit, s | µs a node | changes |\n" + "|---" * 5 + "|")
    for length in lengths:
        before, after = chain(length), chain(length)
        seconds = []
        for op_type in ("Relu", "Tanh"):
            next(node for node in after.graph if node.op_type == "Relu").op_type = op_type
            start = time.process_time()
            changes = len(cf.diff(before, after).changes)
            seconds.append(time.process_time() - start)
        nodes, (same, edited) = len(before.graph), seconds
        print(f"| {nodes} | {same:.2f} | {edited:.2f} | {1e6 * edited / nodes:.0f} | {changes} |")


def write_model(path: Path, weights: int, shift: float) -> None:
    """A sum of weights in an external file, written a few rows at a time."""
    total = source = ir.val("x", ir.DataType.FLOAT, WEIGHT_SHAPE)
    graph = ir.Graph([source], [], nodes=[], opset_imports={"": 21}, name="sum")
    rows = np.random.default_rng(0).standard_normal((64, WEIGHT_SHAPE[1]), np.float32)
    data = path.with_suffix(".data")
    with data.open("wb") as file:
        for number in range(weights):
            place = (data.name, file.tell(), None, ir.DataType.FLOAT)
            tensor = ir.ExternalTensor(*place, shape=ir.Shape(WEIGHT_SHAPE), name=f"w{number}")
            graph.register_initializer(ir.val(tensor.name, const_value=tensor))
            graph.append(ir.node("Add", [total, graph.initializers[tensor.name]]))
            total = graph[-1].outputs[0]
            for _ in range(WEIGHT_SHAPE[0] // len(rows)):
                file.write((rows + number + shift).tobytes())
    graph.outputs.append(total)
    onnx.save(ir.to_proto(ir.Model(graph, ir_version=10)), path)


def weights(gibibytes: int) -> None:
    print(
        "\n| weights of each | values changed | CPU, s | peak, MB | result |\n" + "|---" * 5 + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder, "before.onnx"), Path(folder, "after.onnx")
        write_model(before, 2 * gibibytes, 0)
        for changed, shift in (("none", 0), ("all", 0.125)):
            write_model(after, 2 * gibibytes, shift)
            command = [sys.executable, "-m", "companionforge_rewrite", "diff", before, after]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
                verdict = child.stdout.read().splitlines()[0].partition(": ")[2]
                usage = os.wait4(child.pid, 0)[2]
            seconds, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
            print(f"| {gibibytes} GiB | {changed} | {seconds:.1f} | {peak:.0f} | {verdict} |")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, nargs="*", default=[7, 70, 700])
    parser.add_argument("--gibibytes", type=int, default=2, help="it writes twice this to disk")
    arguments = parser.parse_args()
    if arguments.gibibytes:
        weights(arguments.gibibytes)  # first, as a child's peak counts its parent's
    graphs(arguments.blocks)


if __name__ == "__main__":
    main()
