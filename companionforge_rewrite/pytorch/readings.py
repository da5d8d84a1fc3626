"""The numbers that data gave in an eager run. A trace has only symbols for them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from companionforge_rewrite.pytorch.callers import caller

# A trace may reach the same number by another method than the eager run.
_CONVERSIONS = ("__bool__", "__float__", "__index__", "__int__", "is_nonzero")


class Calls:
    """Names each call of a torch function, alike in every run that takes the same path."""

    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()

    def next(self, func: Callable[..., Any]) -> Hashable:
        frame, name = caller(), getattr(func, "__name__", "")
        site = frame.f_code, frame.f_lineno, "item" if name in _CONVERSIONS else name
        self._counts[site] += 1
        return site, self._counts[site]


def numbers_in(result: Any) -> list[tuple[Any, torch.Tensor | None, int]]:
    """Each number in a result. A size comes with its tensor and axis, any other with its place."""
    found: list[tuple[Any, torch.Tensor | None, int]] = []
    for place, leaf in enumerate(pytree.tree_leaves(result)):
        if isinstance(leaf, torch.Tensor):
            found += [(size, leaf, axis) for axis, size in enumerate(leaf.shape)]
        elif isinstance(leaf, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
            found.append((leaf, None, place))
    return found


class Readings(TorchFunctionMode):
    """The `numbers` in the result of each call during one run on `inputs`."""

    def __init__(self, inputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._calls = Calls()
        self.numbers: dict[Hashable, list[float]] = {None: [n for n, *_ in numbers_in(inputs)]}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call, result = self._calls.next(func), func(*args, **kwargs or {})
        self.numbers[call] = [number for number, *_ in numbers_in(result)]
        return result
