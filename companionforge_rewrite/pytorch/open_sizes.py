"""Keeping sizes open where Python's `int`, `float` and `len` would fix them at one value."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from companionforge_rewrite.pytorch import callers


class _SymbolicInt(type):
    """`int`, but for calls on tensors and sizes, which the real one would fix at one value."""

    def __call__(cls, x: Any = 0, *args: Any, **kwargs: Any) -> Any:
        x = x.item() if isinstance(x, torch.Tensor) else x
        is_symbolic = isinstance(x, torch.SymInt | torch.SymFloat)
        return torch.sym_int(x) if is_symbolic else int(x, *args, **kwargs)

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, int | torch.SymInt)


class _SymbolicFloat(type):
    def __call__(cls, x: Any = 0.0) -> Any:
        x = x.item() if isinstance(x, torch.Tensor) else x
        x = bool(x) if isinstance(x, torch.SymBool) else x
        return torch.sym_float(x) if isinstance(x, torch.SymInt | torch.SymFloat) else float(x)

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, float | torch.SymFloat)


def _symbolic_len(x: Any) -> Any:
    return x.shape[0] if isinstance(x, torch.Tensor) and x.ndim else len(x)


_SYMBOLIC = {
    "int": _SymbolicInt("int", (int,), {}),
    "float": _SymbolicFloat("float", (float,), {}),
    "len": _symbolic_len,
}


class OpenSizes(TorchFunctionMode):
    """Notes the files whose code works on tensors during an eager run, for `tracing` to use."""

    def __init__(self) -> None:
        super().__init__()
        self._scopes: dict[int, dict[str, Any]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        frame = callers.caller()
        if not callers.is_ours(frame):
            self._scopes[id(frame.f_globals)] = frame.f_globals
        return func(*args, **kwargs or {})

    @contextlib.contextmanager
    def tracing(self, builtins: Sequence[str]) -> Iterator[None]:
        """Shadow some of `int`, `float` and `len` in those files."""
        added = [(s, name) for s in self._scopes.values() for name in builtins if name not in s]
        try:
            for scope, name in added:
                scope[name] = _SYMBOLIC[name]
            yield
        finally:
            for scope, name in added:
                scope.pop(name, None)
