"""`verify`, `run` and `bench`."""

from __future__ import annotations

import argparse
from pathlib import Path

from companionforge_rewrite.cli.progress import ProgressPrinter
from companionforge_rewrite.runtime import BACKENDS


def _verify(arguments: argparse.Namespace) -> int:
    from companionforge_rewrite.verification import verify

    result = verify(
        arguments.original,
        arguments.fused,
        arguments.inputs,
        backend=arguments.backend,
        tolerance=arguments.tolerance,
        strict=arguments.strict,
        seed=arguments.seed,
        voxels=arguments.voxels,
        save_vectors=arguments.save_vectors,
        save_failure=arguments.save_failure,
        progress=ProgressPrinter(),
    )
    print(result.to_json() if arguments.json else f"{result}\n", end="")
    return int(not result.passed)


def _run(arguments: argparse.Namespace) -> None:
    from companionforge_rewrite.terminal import columns
    from companionforge_rewrite.verification import run_file

    outputs = run_file(arguments.model, arguments.inputs, arguments.output, arguments.backend)
    rows = [(name, f"{array.dtype}{list(array.shape)}") for name, array in outputs.items()]
    print(*columns(rows, indent=""), sep="\n")


def _bench(arguments: argparse.Namespace) -> None:
    from companionforge_rewrite.verification import bench

    result = bench(
        arguments.original,
        arguments.fused,
        arguments.inputs,
        backend=arguments.backend,
        seed=arguments.seed,
        voxels=arguments.voxels,
        repeats=arguments.repeats,
        threads=arguments.threads,
        progress=ProgressPrinter(),
    )
    print(result.to_json() if arguments.json else f"{result}\n", end="")


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    running = argparse.ArgumentParser(add_help=False)
    running.add_argument(
        "--backend", choices=BACKENDS, default="cpu", help="the fused nodes' kernels (default: cpu)"
    )
    paired = argparse.ArgumentParser(add_help=False, parents=[running])
    paired.add_argument("original", metavar="ORIGINAL", type=Path, help="the model as exported")
    paired.add_argument("fused", metavar="FUSED", type=Path, help="the same after `optimize`")
    paired.add_argument("--voxels", metavar="N", type=int, help="the most rows to make up")
    paired.add_argument("--seed", metavar="N", type=int, default=0, help="of made-up inputs")
    paired.add_argument("--json", action="store_true", help="print the result as JSON")
    one_set = "an .npz file or an ONNX test-data folder"

    verify = commands.add_parser(
        "verify", parents=[paired], help="check that a fused model gives its original's outputs"
    )
    verify.set_defaults(run=_verify)
    verify.add_argument(
        "--inputs",
        metavar="PATH",
        type=Path,
        nargs="+",
        action="extend",
        help=".npz files or ONNX test-data folders (default: make some up)",
    )
    verify.add_argument(
        "--tolerance", metavar="X", type=float, help="for floats (default: by their dtype)"
    )
    verify.add_argument(
        "--strict",
        action="store_true",
        help="fail even if only rounding at a threshold differs",
    )
    verify.add_argument(
        "--save-vectors", metavar="DIR", type=Path, help="write each fused node as an ONNX test"
    )
    verify.add_argument(
        "--save-failure",
        metavar="DIR",
        type=Path,
        help="where to keep a failing input (default: the temporary folder)",
    )

    run = commands.add_parser("run", parents=[running], help="run a model, fused or not")
    run.set_defaults(run=_run)
    run.add_argument("model", metavar="MODEL", type=Path, help="the model to run")
    run.add_argument("--inputs", metavar="X.npz", type=Path, required=True, help=one_set)
    run.add_argument("-o", "--output", metavar="Y.npz", type=Path, help="write the outputs")

    bench = commands.add_parser(
        "bench", parents=[paired], help="measure time and memory before and after fusing"
    )
    bench.set_defaults(run=_bench)
    bench.add_argument("--inputs", metavar="X.npz", type=Path, help=f"{one_set} (default: made up)")
    bench.add_argument(
        "--repeats", metavar="N", type=int, default=5, help="timed runs (default: 5)"
    )
    bench.add_argument(
        "--threads", metavar="N", type=int, default=0, help="for both (default: every core)"
    )
