"""The peak memory of `optimize` on gigabytes of weights, and its time on graphs of hard shapes.

The tests use these models too, at a small scale.
"""

from __future__ import annotations

import argparse
import itertools
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

TAPS = 27
OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
_node, _info = helper.make_node, helper.make_tensor_value_info


def _model(nodes, inputs, output, constants=(), functions=()) -> onnx.ModelProto:
    graph = helper.make_graph(nodes, "graph", inputs, [output], constants)
    return helper.make_model(graph, ir_version=10, opset_imports=OPSETS, functions=functions)


def _stored(data: Path, name: str, dtype: int, *shape: int) -> TensorProto:
    """Append a weight to a data file, a block at a time."""
    bits = {TensorProto.FLOAT: 32, TensorProto.FLOAT16: 16, TensorProto.INT4: 4}[dtype]
    length = math.prod(shape) * bits // 8
    numbers = np.random.default_rng(0).normal(size=2**18 + 1)
    block = numbers.astype(np.float16 if bits == 16 else np.float32).tobytes()
    with data.open("ab") as file:
        place = {"location": data.name, "offset": file.tell(), "length": length}
        for start in range(0, length, len(block)):
            file.write(block[: length - start])
    tensor = TensorProto(name=name, data_type=dtype, dims=shape, data_location=TensorProto.EXTERNAL)
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def convolutions(data: Path, layers: int, channels: int, dtype: int = TensorProto.FLOAT):
    """Each weight is [taps * in, out], which needs a new layout, and takes in a BatchNorm."""
    kind = helper.tensor_dtype_to_np_dtype(dtype)
    constants = [
        numpy_helper.from_array(np.array(0), "zero"),
        numpy_helper.from_array(np.array([-1]), "last"),
        numpy_helper.from_array(np.linspace(1, 2, channels, dtype=kind), "norm"),
    ]
    nodes = [
        _node("Max", ["table", "zero"], ["rows"]),
        _node("GreaterOrEqual", ["table", "zero"], ["found"]),
        _node("Cast", ["found"], ["present"], to=dtype),
        _node("Unsqueeze", ["present", "last"], ["mask"]),
    ]
    for n in range(layers):
        constants.append(_stored(data, f"w{n}", dtype, TAPS * channels, channels))
        nodes += [
            _node("Gather", [f"x{n}", "rows"], [f"gathered{n}"]),
            _node("Mul", [f"gathered{n}", "mask"], [f"masked{n}"]),
            _node("Flatten", [f"masked{n}"], [f"flat{n}"]),
            _node("MatMul", [f"flat{n}", f"w{n}"], [f"y{n}"]),
            _node("BatchNormalization", [f"y{n}", *["norm"] * 4], [f"x{n + 1}"]),
        ]
    inputs = [_info("x0", dtype, ["n", channels]), _info("table", TensorProto.INT64, ["n", TAPS])]
    return _model(nodes, inputs, _info(f"x{layers}", dtype, ["n", channels]), constants)


def one_weight(data: Path, side: int, dtype: int = TensorProto.FLOAT):
    nodes = [_node("Cast", ["w"], ["wide"], to=1), _node("MatMul", ["x", "wide"], ["y"])]
    x, y = (_info(name, TensorProto.FLOAT, ["n", side]) for name in "xy")
    return _model(nodes, [x], y, [_stored(data, "w", dtype, side, side)])


def _chain(count: int, step, dtype: int = TensorProto.FLOAT, **parts) -> onnx.ModelProto:
    nodes = list(itertools.chain.from_iterable(step(f"x{n}", f"x{n + 1}") for n in range(count)))
    return _model(nodes, [_info("x0", dtype, ["n"])], _info(f"x{count}", dtype, [None]), **parts)


def calls(count: int) -> onnx.ModelProto:
    body = [_node("Neg", ["a"], ["b"]), _node("Relu", ["b"], ["c"])]
    function = helper.make_function("local", "F", ["a"], ["c"], body, OPSETS)
    return _chain(count, lambda x, y: [_node("F", [x], [y], domain="local")], functions=[function])


def masks(count: int) -> onnx.ModelProto:
    """Integers that are filtered again and again, as by `x = x[x > 0] - 1`."""

    def step(x: str, y: str) -> list[onnx.NodeProto]:
        return [
            _node("Greater", [x, "zero"], [f"{y}.mask"]),
            _node("NonZero", [f"{y}.mask"], [f"{y}.places"]),
            _node("Transpose", [f"{y}.places"], [f"{y}.rows"]),
            _node("GatherND", [x, f"{y}.rows"], [f"{y}.kept"]),
            _node("Sub", [f"{y}.kept", "one"], [y]),
        ]

    numbers = [numpy_helper.from_array(np.array(n), name) for n, name in enumerate(["zero", "one"])]
    return _chain(count, step, TensorProto.INT64, constants=numbers)


def plain(count: int) -> onnx.ModelProto:
    return _chain(count, lambda x, y: [_node("Relu", [x], [y])])


CASES = {
    "38 convolutions, 1024 channels": lambda data: convolutions(data, 38, 1024),
    "76 of them in float16": lambda data: convolutions(data, 76, 1024, TensorProto.FLOAT16),
    "3 convolutions, 3584 channels": lambda data: convolutions(data, 3, 3584),
    "one float32 tensor": lambda data: one_weight(data, 2**15),
    "one int4 tensor": lambda data: one_weight(data, 92682, TensorProto.INT4),
    "20,000 calls of a function": lambda _: calls(20_000),
    "2,000 masks in a chain": lambda _: masks(2000),
    "200,000 nodes": lambda _: plain(200_000),
    "1,000,001 nodes": lambda _: plain(1_000_001),
}


def measure(name: str, folder: Path) -> str:
    # Another process builds the model, as a child's peak starts from its parent's.
    subprocess.run([sys.executable, __file__, name, "--only-write", folder], check=True)
    command = [sys.executable, "-m", "companionforge_rewrite", "optimize", "in.onnx", "-o", "out"]
    process = subprocess.Popen(command, cwd=folder, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    size = sum(path.stat().st_size for path in folder.glob("in.data"))
    return (
        f"| {name} | {size / 1e9:.1f} | {usage.ru_maxrss * 1024 / 1e6:.0f} "
        f"| {usage.ru_utime + usage.ru_stime:.1f} | {os.waitstatus_to_exitcode(status)} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="?", default="", help="run the cases that have these")
    parser.add_argument("--only-write", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    names = [name for name in CASES if arguments.words in name]
    if folder := arguments.only_write:
        onnx.save(CASES[names[0]](folder / "in.data"), folder / "in.onnx")
        return
    print("| model | weights, GB | peak, MB | CPU, s | exit status |\n" + "|---" * 5 + "|")
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(name, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
