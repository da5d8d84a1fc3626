"""Running fused models in a stock onnxruntime.

Optimising needs none of onnxruntime, cffi and Numba, so they are imported only by the calls.
"""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

from companionforge_rewrite.errors import RuntimeUnavailableError

if TYPE_CHECKING:
    import onnx
    import onnx_ir as ir
    import onnxruntime

    from companionforge_rewrite.runtime.binding import Bind

__all__ = ["BACKENDS", "BackendName", "create_session", "is_interpreted", "register_kernels"]

BackendName = Literal["cpu", "triton"]
BACKENDS: tuple[BackendName, ...] = get_args(BackendName)


def register_kernels(
    session_options: onnxruntime.SessionOptions, backend: BackendName = "cpu"
) -> None:
    """Let the sessions that are made with `session_options` run `com.companionforge` ops."""
    if importlib.util.find_spec(f"{__name__}._shim") is None:
        raise RuntimeUnavailableError(
            "running fused models needs a small C extension, which was not built when "
            "companionforge-rewrite was installed: install a C compiler and Python's headers, "
            "then reinstall the package with pip's --force-reinstall --no-cache-dir"
        )
    from companionforge_rewrite.runtime import binding

    binding.register(session_options, _node_class(backend))


def is_interpreted(backend: BackendName) -> bool:
    """Whether its kernels would run in Triton's interpreter, which suits only a few voxels."""
    _node_class(backend)  # says what is missing
    if backend == "cpu":
        return False
    from companionforge_rewrite.kernels.triton import Device

    return Device.best().place.type == "cpu"


def _node_class(backend: BackendName) -> Bind:
    if backend == "cpu":
        from companionforge_rewrite.runtime.cpu_node import CpuNode

        return CpuNode
    if backend != "triton":
        raise ValueError(f"backend takes one of {', '.join(BACKENDS)}, not {backend!r}")
    if not all(map(importlib.util.find_spec, ("torch", "triton"))):
        raise RuntimeUnavailableError(
            "the Triton back end needs torch and Triton: install the package's `triton` extra"
        )
    from companionforge_rewrite.runtime.triton_node import TritonNode

    return TritonNode


def create_session(
    model_or_path: str | os.PathLike[str] | bytes | onnx.ModelProto | ir.Model,
    sess_options: onnxruntime.SessionOptions | None = None,
    providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
    *,
    backend: BackendName = "cpu",
    **kwargs: Any,
) -> onnxruntime.InferenceSession:
    """Check a model's `com.companionforge` nodes, and open it with our kernels registered.

    The other arguments are those of `onnxruntime.InferenceSession`. A bad node raises
    `ContractError` here, and input past a node's limits raises `InputError` from `run`. A
    ScatterND with a reduction is opened in a spelling that onnxruntime's threads cannot race on.
    """
    import onnxruntime

    from companionforge_rewrite.runtime.session import Session

    options = onnxruntime.SessionOptions() if sess_options is None else sess_options
    register_kernels(options, backend)
    return Session(model_or_path, _node_class(backend), options, providers, **kwargs)
