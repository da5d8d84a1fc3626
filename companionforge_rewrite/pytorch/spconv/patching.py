"""Giving spconv's layers another `forward`. Its other modules need none."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import torch

from companionforge_rewrite.errors import ExportError, InputError

Forwards = Mapping[str, Callable[..., Any]]  # by the name of spconv's class


class UnsupportedError(Exception):
    """Its text completes "the layer ..."."""


def _unknown(*_: Any, **__: Any) -> None:
    raise UnsupportedError("is not supported")


def _is_plain_pytorch(kind: type) -> bool:
    is_table = kind.__name__ in ("AddTable", "ConcatTable", "JoinTable")
    return is_table or kind.__module__.removeprefix("spconv.pytorch") in (
        "",
        ".identity",
        ".modules",
    )


def _owner_of_forward(layer: torch.nn.Module) -> type | None:
    """The class of spconv's whose `forward` calls its compiled code, if the layer has one."""
    owners = (
        c
        for c in type(layer).__mro__
        if c.__module__.startswith("spconv.") and "forward" in vars(c)
    )
    owner = next(owners, None)
    return None if owner is None or _is_plain_pytorch(owner) else owner


def _replace_forward(layer: torch.nn.Module, path: str, forwards: Forwards) -> None:
    if (owner := _owner_of_forward(layer)) is None:
        return
    kind = type(layer)
    run: Callable[..., Any] = forwards.get(owner.__name__, _unknown)

    def forward(self: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return run(self, input, *args, **kwargs)
        except (UnsupportedError, InputError) as reason:
            raise ExportError(f"the {kind.__name__} at {path!r} {reason}") from None

    # The new class comes just before spconv's, so a subclass's own forward still runs and calls it.
    ours = type(kind.__name__, (owner,), {"forward": forward})
    layer.__class__ = ours if kind is owner else type(kind.__name__, (kind, ours), {})


def with_forwards(module: torch.nn.Module, forwards: Forwards) -> torch.nn.Module:
    for path, layer in module.named_modules():
        _replace_forward(layer, path, forwards)
    return module


def has_layers(module: torch.nn.Module) -> bool:
    return any(map(_owner_of_forward, module.modules()))


def traceable_tensors() -> contextlib.AbstractContextManager[Any]:
    """spconv's own switch for tracing, which keeps its tensors from asserting on their sizes."""
    core = sys.modules.get("spconv.pytorch.core")
    return (
        mock.patch.object(core, "SPCONV_FX_TRACE_MODE", True) if core else contextlib.nullcontext()
    )
