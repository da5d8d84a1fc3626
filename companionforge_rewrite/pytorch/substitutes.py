"""Calls that a trace cannot follow, and the same in terms that it can."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from companionforge_rewrite.pytorch.symbols import SYMBOLIC

_MANY_POINTS = 25  # from which `cdist` multiplies matrices, which is faster and less exact


def is_substitute(frame: FrameType) -> bool:
    """The tests in this file count as decisions of the module."""
    return frame.f_globals is globals()


def _equal(x: Tensor, other: Tensor) -> Tensor:
    is_alike = x.ndim == other.ndim and x.shape == other.shape
    return (x == other).all() if is_alike else torch.tensor(False)


def _all_close(*args: Any, **kwargs: Any) -> Tensor:
    return torch.isclose(*args, **kwargs).all()


# These give a Python boolean, where a trace needs a tensor to test.
PREDICATES: dict[Any, Callable[..., Tensor]] = {
    Tensor.__bool__: Tensor.bool,
    Tensor.is_nonzero: Tensor.bool,
    torch.is_nonzero: Tensor.bool,
    Tensor.equal: _equal,
    torch.equal: _equal,
    Tensor.allclose: _all_close,
    torch.allclose: _all_close,
    Tensor.__contains__: lambda x, element: (x == element).any(),
}


def _has_symbols(data: Any) -> bool:
    return any(isinstance(leaf, SYMBOLIC) for leaf in pytree.tree_leaves(data))


def _as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    make: Any = torch.tensor if _has_symbols(data) else torch.as_tensor
    return make(data, dtype=dtype, device=device)  # type: ignore[no-any-return]


def _new_tensor(like: Tensor, data: Any, **options: Any) -> Tensor:
    if not _has_symbols(data):
        return like.new_tensor(data, **options)
    options = {"dtype": like.dtype, "device": like.device, **options}
    return torch.tensor(data, **options)


def _is_place(item: Any) -> bool:
    return isinstance(item, Tensor) and not item.ndim and item.dtype in (torch.int32, torch.int64)


def _set_item(x: Tensor, index: Any, value: Any) -> None:
    """`keep[scores.argmax()] = True`. The tracer reads at such a place, but does not write."""
    items = index if isinstance(index, tuple) else (index,)
    others = [item for item in items if not (_is_place(item) or isinstance(item, torch.SymInt))]
    if len(others) == len(items) or not all(type(item) in (int, slice) for item in others):
        x[index] = value
    else:
        x[index][...] = value


def _distances(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str | None = None) -> Tensor:
    if compute_mode in (None, "use_mm_for_euclid_dist_if_necessary"):
        is_many = p == 2 and (x1.shape[-2] > _MANY_POINTS) | (x2.shape[-2] > _MANY_POINTS)
        compute_mode = "use_mm_for_euclid_dist" if is_many else "donot_use_mm_for_euclid_dist"
    return torch.cdist(x1, x2, p, compute_mode)


def _pad_sequence(
    items: list[Tensor], batch_first: bool, padding_value: float, padding_side: str
) -> Tensor:
    longest, padded = functools.reduce(torch.sym_max, (x.shape[0] for x in items)), []
    for x in items:
        filler = x.new_full((longest - x.shape[0], *x.shape[1:]), padding_value)
        padded.append(torch.cat([x, filler] if padding_side == "right" else [filler, x]))
    return torch.stack(padded, 0 if batch_first else 1)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    torch.cdist: _distances,
    torch._C._nn.pad_sequence: _pad_sequence,
    torch.as_tensor: _as_tensor,
    Tensor.new_tensor: _new_tensor,
    Tensor.__setitem__: _set_item,
}
