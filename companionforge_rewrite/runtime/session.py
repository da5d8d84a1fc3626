"""An InferenceSession that checks our nodes first, and raises our kernels' errors as themselves."""

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from companionforge_rewrite import files, registry
from companionforge_rewrite.errors import ModelError
from companionforge_rewrite.runtime import failures

Source = str | os.PathLike[str] | bytes | onnx.ModelProto | ir.Model


def _with_our_errors(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as report:
            if (error := failures.claim(report)) is None:
                raise
            raise error from None

    return call


class Session(onnxruntime.InferenceSession):  # type: ignore[misc]
    @_with_our_errors
    def __init__(self, source: Source, *args: Any, **kwargs: Any) -> None:
        registry.check_model(_without_external_data(source))
        if isinstance(source, ir.Model) and _needs_files(source):
            self._folder = tempfile.TemporaryDirectory()  # onnxruntime maps the weights from it
            path = Path(self._folder.name, "model.onnx")
            ir.save(source, path, external_data="model.data")
            source = path
        if isinstance(source, ir.Model):
            source = ir.to_proto(source)
        if isinstance(source, onnx.ModelProto):
            source = source.SerializeToString()
        with failures.raising_postponed():
            super().__init__(source, *args, **kwargs)

    run = _with_our_errors(onnxruntime.InferenceSession.run)
    run_with_iobinding = _with_our_errors(onnxruntime.InferenceSession.run_with_iobinding)
    run_with_ort_values = _with_our_errors(onnxruntime.InferenceSession.run_with_ort_values)


def _without_external_data(source: Source) -> ir.Model:
    if isinstance(source, ir.Model):
        return source
    try:
        if isinstance(source, bytes):
            source = onnx.load_from_string(source)
        elif not isinstance(source, onnx.ModelProto):
            source = onnx.load(source, format="protobuf", load_external_data=False)
    except (OSError, DecodeError) as error:
        raise ModelError(f"cannot read the model: {error}") from None
    return ir.from_proto(source)


def _needs_files(model: ir.Model) -> bool:
    """Whether the weights are on disk already, or too large for one message."""
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    size = sum(value.const_value.nbytes for value in values if value.const_value is not None)
    return bool(files.external_tensors(model)) or size > files.MAX_EMBEDDED_BYTES
