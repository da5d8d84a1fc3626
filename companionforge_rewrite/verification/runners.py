"""The two places where a model can run. Both raise ModelError on opening, and then RunError."""

from __future__ import annotations

import contextlib
import signal
import subprocess
import sys
from dataclasses import dataclass
from typing import Any, Protocol

from companionforge_rewrite import assertions
from companionforge_rewrite.errors import CompanionforgeError, InputError, ModelError, RunError
from companionforge_rewrite.verification import worker
from companionforge_rewrite.verification.worker import Arrays, Program


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int | None


class Runner(Protocol):
    def run(self, program: Program, feed: Arrays) -> Arrays: ...

    def close(self) -> None: ...


def _cannot_open(error: object) -> ModelError:
    return ModelError(f"onnxruntime cannot open it: {error}")


class ThisProcess:
    """For fused models, whose kernels are compiled once for the process."""

    def __init__(self) -> None:
        self._worker = worker.Worker()

    def run(self, program: Program, feed: Arrays) -> Arrays:
        try:
            self._worker.open(program)
        except CompanionforgeError:
            raise
        except Exception as error:  # onnxruntime's errors share no base
            raise _cannot_open(error) from error
        try:
            return self._worker.run(feed)
        except Exception as error:
            raise RunError(str(error), is_refusal=isinstance(error, InputError)) from error

    def close(self) -> None:
        self._worker.close()


class ChildProcess:
    """For originals, which can kill their process, and for measuring memory."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self.peak_bytes: int | None = None  # of the last run

    def run(self, program: Program, feed: Arrays) -> Arrays:
        reply, outputs = self._ask(program, feed, repeats=0)
        self.peak_bytes = reply["peak"]
        return outputs

    def measure(self, program: Program, feed: Arrays, repeats: int) -> Cost:
        reply, _ = self._ask(program, feed, repeats)
        return Cost(reply["seconds"], reply["peak"])

    def _ask(self, program: Program, feed: Arrays, repeats: int) -> tuple[dict[str, Any], Arrays]:
        if self._process is None:
            command = [sys.executable, "-P", worker.__file__]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process, (model, *options) = self._process, program
        assert process.stdin is not None
        assert process.stdout is not None
        path, data = ("", model) if isinstance(model, bytes) else (model, b"")
        request = {"path": path, "options": options, "repeats": repeats}
        try:
            worker.send(process.stdin, request, feed, data)
            reply, outputs, _ = worker.receive(process.stdout)
        except (EOFError, BrokenPipeError):
            status = process.wait()
            self.close()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise RunError(f"onnxruntime's process died ({cause})") from None
        if "error" in reply and "opened" in reply:
            if failed_check := assertions.failure_in(reply["error"]):
                raise RunError(str(failed_check), is_refusal=True)
            raise RunError(reply["error"], is_refusal=reply["kind"] == InputError.__name__)
        if "error" in reply:
            raise _cannot_open(reply["error"])
        return reply, outputs

    def close(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            with contextlib.suppress(BrokenPipeError), process:  # closing flushes the requests
                process.kill()
