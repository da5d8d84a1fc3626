"""Refusing input. In a trace these become assertions, which `export` writes into the file."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from companionforge_rewrite.errors import InputError


def refuse_rows(is_wrong: Tensor, requirement: str, fault: Callable[[int], str]) -> None:
    """A file says that it requires `requirement`. An eager run gives the first row's `fault`."""
    if torch.compiler.is_compiling():
        torch._assert_async(is_wrong.sum() == 0, requirement)
    elif is_wrong.any():
        raise InputError(fault(int(is_wrong.nonzero()[0, 0])))


def to_test(coords: Tensor) -> Tensor:
    """The rows to hold to bounds that include 0. A file needs only each column's extremes."""
    if not torch.compiler.is_compiling():
        return coords
    rows = torch.cat([coords, coords.new_zeros(1, coords.shape[1])])
    return torch.stack([rows.amin(0), rows.amax(0)])


def require(holds: bool, requirement: str, fault: Callable[[], str]) -> None:
    """As `refuse_rows`, for a test of sizes."""
    if statically_known_true(holds):
        return
    if not isinstance(holds, torch.SymBool):
        raise InputError(fault())
    torch._assert_async(torch.full((), holds, dtype=torch.bool), requirement)
