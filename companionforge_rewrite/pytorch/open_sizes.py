"""Keeping sizes open where the tracer would fix them at one value, or give up."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental import symbolic_shapes
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from companionforge_rewrite.analysis.terms import MAX_SIZE


class _BoundedSizes(TorchFunctionMode):
    """Traces a size that data makes as an ordinary one, since operators branch on 0 and 1.

    The bounds only choose those branches. The exported operators take any size.
    """

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[Any] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        for tensor in pytree.tree_leaves(result):
            for size in getattr(tensor, "shape", ()):
                if symbolic_shapes.free_unbacked_symbols(size) and size.node.expr not in self._seen:
                    self._seen.add(size.node.expr)
                    spare, count = size.node.expr.as_coeff_Add()
                    if count.is_symbol and spare >= 0:
                        torch._check(size > 1)
                        torch._check(size <= MAX_SIZE)
        return result


class _SymbolicInt(type):
    """`int`, but for calls on tensors and sizes, which the real one would fix at one value."""

    def __call__(cls, x: Any = 0, *args: Any, **kwargs: Any) -> Any:
        x = x.item() if isinstance(x, torch.Tensor) else x
        is_symbolic = isinstance(x, torch.SymInt | torch.SymFloat)
        return torch.sym_int(x) if is_symbolic else int(x, *args, **kwargs)

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, int | torch.SymInt)


def _symbolic_len(x: Any) -> Any:
    return x.shape[0] if isinstance(x, torch.Tensor) and x.ndim else len(x)


_SYMBOLIC = {"int": _SymbolicInt("int", (int,), {}), "len": _symbolic_len}


class OpenSizes(TorchFunctionMode):
    """Notes the files whose code works on tensors during an eager run, for `tracing` to use."""

    def __init__(self) -> None:
        super().__init__()
        self._scopes: dict[int, dict[str, Any]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        frame = sys._getframe(1)
        while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] == "torch":
            frame = frame.f_back
        if not str(frame.f_globals.get("__name__")).startswith(f"{__package__}."):
            self._scopes[id(frame.f_globals)] = frame.f_globals
        return func(*args, **kwargs or {})

    @contextlib.contextmanager
    def tracing(self, builtins: Sequence[str]) -> Iterator[None]:
        """Shadow some of `int` and `len` in those files, and bound the sizes that data makes."""
        added = [(s, name) for s in self._scopes.values() for name in builtins if name not in s]
        try:
            for scope, name in added:
                scope[name] = _SYMBOLIC[name]
            with _BoundedSizes():
                yield
        finally:
            for scope, name in added:
                scope.pop(name, None)
