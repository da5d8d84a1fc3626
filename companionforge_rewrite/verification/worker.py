"""Running a model in onnxruntime, here or as a child process.

The child runs this file as a script. It imports the package only to run fused nodes, so that an
original meets a stock onnxruntime, and starts quickly.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import json
import os
import re
import signal
import statistics
import sys
import timeit
from collections.abc import Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import ml_dtypes
import numpy as np
import numpy.typing as npt

if TYPE_CHECKING:
    from companionforge_rewrite.runtime import BackendName

Arrays = dict[str, npt.NDArray[Any]]

_BFLOAT16 = 16  # ONNX's number for it


class Program(NamedTuple):
    model: str | bytes  # a path, or the model itself
    folder: str  # of its external weights
    backend: BackendName | None  # None for a stock session
    threads: int  # 0 for onnxruntime's default
    as_written: bool  # with onnxruntime's optimiser off


class Worker:
    """Keeps one session open at a time, so that no weight is in memory twice."""

    def __init__(self) -> None:
        self._program: Program | None = None
        self._session: Any = None

    def open(self, program: Program, *, arena: bool = False) -> None:
        import onnxruntime as ort

        if program == self._program:
            return
        self.close()
        options = ort.SessionOptions()
        options.log_severity_level = 4  # it would print each error as well as raise it
        options.intra_op_num_threads = program.threads
        options.enable_cpu_mem_arena = arena
        if program.as_written:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if isinstance(program.model, bytes):
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, program.folder)
        arguments = (program.model, options, ["CPUExecutionProvider"])
        if program.backend is None:
            self._session = ort.InferenceSession(*arguments, enable_fallback=False)
        else:
            from companionforge_rewrite.runtime import create_session

            self._session = create_session(
                *arguments, backend=program.backend, enable_fallback=False
            )
        self._program = program

    def close(self) -> None:
        self._program = self._session = None

    def run(self, feed: Arrays) -> Arrays:
        """The outputs by name. A sequence `x` comes as `x[length]`, `x[0]` and so on."""
        outputs = self._session.get_outputs()
        feed = {name: np.asarray(array, order="C") for name, array in feed.items()}
        if any("bfloat16" in value.type for value in (*self._session.get_inputs(), *outputs)):
            values = {name: _ort_value(array) for name, array in feed.items()}
            results = list(map(_array, self._session.run_with_ort_values(None, values)))
        else:
            results = self._session.run(None, feed)
        arrays = {}
        for output, result in zip(outputs, results, strict=True):
            if isinstance(result, list):
                arrays[f"{output.name}[length]"] = np.array(len(result))
                arrays |= {f"{output.name}[{i}]": _plain(item) for i, item in enumerate(result)}
            else:
                arrays[output.name] = _plain(result)
        return arrays

    def measure(self, program: Program, feed: Arrays, repeats: int) -> tuple[float, int | None]:
        """The median seconds of a run, and the bytes that opening and running take at most."""
        self.open(program, arena=True)
        self.run(feed)  # compiles the kernels, and packs the weights
        seconds = statistics.median(timeit.repeat(lambda: self.run(feed), number=1, repeat=repeats))
        self.close()
        gc.collect()
        memory = _PeakMemory()
        self.open(program, arena=True)
        self.run(feed)
        peak = memory.peak()
        self.close()
        return seconds, peak


def _plain(result: Any) -> npt.NDArray[Any]:
    array = np.asarray(result)
    return array.astype(str) if array.dtype == object else array


# onnxruntime neither takes nor gives numpy's bfloat16.
def _ort_value(array: npt.NDArray[Any]) -> Any:
    from onnxruntime import OrtValue

    if array.dtype == ml_dtypes.bfloat16:
        return OrtValue.ortvalue_from_numpy_with_onnx_type(array, _BFLOAT16)
    return OrtValue.ortvalue_from_numpy(array)


def _array(value: Any) -> Any:
    if value.element_type() != _BFLOAT16:
        return value.numpy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, ml_dtypes.bfloat16).reshape(value.shape())


class _PeakMemory:
    """How far resident memory rises from now on. Only Linux can tell."""

    def __init__(self) -> None:
        self._start = None
        if sys.platform == "linux":
            ctypes.CDLL(None).malloc_trim(0)  # or what was freed would be used again unseen
            with contextlib.suppress(OSError):  # a sandbox may have no such file
                Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
                self._start = self._high_water()

    def peak(self) -> int | None:
        return None if self._start is None else self._high_water() - self._start

    @staticmethod
    def _high_water() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def send(pipe: IO[bytes], header: Mapping[str, Any], arrays: Arrays, model: bytes = b"") -> None:
    """Write a line of JSON, and then raw bytes."""
    layouts = [
        (name, "bfloat16" if x.dtype == ml_dtypes.bfloat16 else x.dtype.str, x.shape)
        for name, x in arrays.items()
    ]
    pipe.write(json.dumps([header, layouts, len(model)]).encode() + b"\n")
    pipe.write(model)
    for array in arrays.values():
        pipe.write(array.tobytes())
    pipe.flush()


def receive(pipe: IO[bytes]) -> tuple[dict[str, Any], Arrays, bytes]:
    def read(size: int) -> bytes:
        if len(data := pipe.read(size)) < size:
            raise EOFError
        return data

    if not (line := pipe.readline()).endswith(b"\n"):
        raise EOFError
    header, layouts, model_size = json.loads(line)
    model, arrays = read(model_size), {}
    for name, dtype, shape in layouts:
        size = np.dtype(dtype).itemsize * int(np.prod(shape))
        arrays[name] = np.frombuffer(read(size), dtype).reshape(shape)
    return header, arrays, model


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not mix with the replies
    worker = Worker()
    while True:
        try:
            request, feed, model = receive(sys.stdin.buffer)
        except EOFError:
            return
        program = Program(request["path"] or model, *request["options"])
        reply: dict[str, Any] = {}
        outputs = {}
        try:
            worker.open(program, arena=bool(request["repeats"]))
            reply["opened"] = True
            if request["repeats"]:
                reply["seconds"], reply["peak"] = worker.measure(program, feed, request["repeats"])
            else:
                memory = _PeakMemory()
                outputs = worker.run(feed)
                reply["peak"] = memory.peak()
        except Exception as error:  # onnxruntime's errors share no base
            reply["error"], reply["kind"] = str(error), type(error).__name__
        send(replies, reply, outputs)


if __name__ == "__main__":
    _serve()
