"""An InferenceSession that checks our nodes first, and raises refusals as our own errors."""

import functools
import gc
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime

from companionforge_rewrite import assertions, files, registry, scatters
from companionforge_rewrite.graphs import all_nodes
from companionforge_rewrite.runtime import binding, failures

Source = str | os.PathLike[str] | bytes | onnx.ModelProto | ir.Model

_WORTH_COLLECTING = 64 * 2**20


def _with_our_errors(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as report:
            if (error := failures.claim(report) or assertions.failure_in(report)) is None:
                raise
            raise error from None

    return call


class Session(onnxruntime.InferenceSession):  # type: ignore[misc]
    @_with_our_errors
    def __init__(self, source: Source, bind: binding.Bind, *args: Any, **kwargs: Any) -> None:
        self._bind = bind
        model = _checked(source)
        is_changed = scatters.respell(model) or files.was_mended(model)
        if isinstance(source, bytes | onnx.ModelProto):
            # The session's options say where its external weights are, if it has any.
            source = files.to_proto(model) if is_changed else source
        elif is_changed or isinstance(source, ir.Model) or not files.is_binary(Path(source)):
            source = self._stored(model) if _needs_files(model) else files.to_proto(model)
        is_large = _embedded_bytes(model) > _WORTH_COLLECTING
        del model
        if is_large:
            gc.collect()  # a graph is cyclic, and would keep its copy of the weights
        if isinstance(source, onnx.ModelProto):
            source = source.SerializeToString()
        with failures.raising_postponed():
            super().__init__(source, *args, **kwargs)

    def _stored(self, model: ir.Model) -> Path:
        self._folder = tempfile.TemporaryDirectory()  # onnxruntime maps the weights from it
        path = Path(self._folder.name, "model.onnx")
        files.save(model.clone(), path, external=True)
        return path

    def get_session_options(self) -> onnxruntime.SessionOptions:
        """The session's options, with our kernels, which onnxruntime's copy of them lacks."""
        options = super().get_session_options()
        binding.register(options, self._bind)
        return options

    set_providers = _with_our_errors(
        failures.raising_postponed()(onnxruntime.InferenceSession.set_providers)
    )
    run = _with_our_errors(onnxruntime.InferenceSession.run)
    run_with_iobinding = _with_our_errors(onnxruntime.InferenceSession.run_with_iobinding)
    run_with_ort_values = _with_our_errors(onnxruntime.InferenceSession.run_with_ort_values)


def _checked(source: Source) -> ir.Model:
    """The model, or a copy if it is the caller's and has to be changed."""
    if isinstance(source, str | os.PathLike):
        return files.load(Path(source), registry.check_model)
    if not isinstance(source, ir.Model):
        source = files.from_proto(files.parse(source) if isinstance(source, bytes) else source)
    elif source.functions or any(map(scatters.reduces, all_nodes(source))):
        source = source.clone()
        files.drop_alias(source)
    registry.check_model(source)
    return source


def _embedded_bytes(model: ir.Model) -> int:
    return sum(t.nbytes for t in files.all_tensors(model) if not isinstance(t, ir.ExternalTensor))


def _needs_files(model: ir.Model) -> bool:
    """Whether the weights are on disk already, or too large for one message."""
    return bool(files.external_tensors(model)) or files.is_too_large_to_embed(model)
