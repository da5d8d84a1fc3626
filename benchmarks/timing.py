"""Timing two ways to one result, in one run."""

from __future__ import annotations

import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
import torch
from layers import Feed

import companionforge_rewrite as cf
from companionforge_rewrite.pytorch import export

sys.path.append(str(Path(__file__).parents[1] / "examples"))

THREADS = torch.get_num_threads()


class Timed(NamedTuple):
    ms: float
    result: Any


def fastest(run: Callable[[], Any], least_runs: int = 5, seconds: float = 1) -> Timed:
    """The least time of several runs that take `seconds` or more in all, after one to warm up."""
    result, times = run(), []
    while len(times) < least_runs or sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return Timed(1000 * min(times), result)


def timed(model: onnx.ModelProto, feed: Feed, threads: int = THREADS, seconds: float = 1) -> Timed:
    """The session ends with the call, as an idle one's threads spin."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = cf.create_session(model, options)
    return fastest(lambda: session.run(None, feed), seconds=seconds)


def fused(model: onnx.ModelProto, **options: Any) -> onnx.ModelProto:
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    assert cf.optimize(copy, **options).layers, "nothing fused"
    return copy


def check(actual: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> None:
    for ours, theirs in zip(actual, wanted, strict=True):
        slack = {"e": 2e-2, "f": 1e-4}.get(theirs.dtype.char, 0)
        np.testing.assert_allclose(ours, theirs, rtol=slack, atol=slack)


def both(model: onnx.ModelProto, feed: Feed, threads: int = THREADS) -> tuple[float, float]:
    """The milliseconds of a model unfused and fused, whose outputs must agree."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3  # its ScatterND races on more
    wanted = cf.create_session(model, options).run(None, feed)
    after = timed(fused(model), feed, threads)
    check(after.result, wanted)
    return timed(model, feed, threads).ms, after.ms


def exported(module: torch.nn.Module, feed: Feed, rows: int = 500) -> onnx.ModelProto:
    """Through `export`, traced on a few rows."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        export(module.eval(), [torch.from_numpy(x[:rows]) for x in feed.values()], path)
        return onnx.load(path)


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print("|---" * len(names) + "|")
