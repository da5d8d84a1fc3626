"""Launching a kernel where its tensors are, and the pieces that kernels share."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from companionforge_rewrite.kernels.backend import NO_FAULT
from companionforge_rewrite.kernels.triton.interpreter import interpret

ITEMS = 256  # what a program takes of a flat list
OPTIONS = {"enable_fp_fusion": True}  # Triton's default changes in 3.10
_CLEAR = 2**63 - 1


class Kernel:
    """`triton.jit`, compiled for tensors on a GPU and interpreted for others.

    An argument annotated `tl.int64` is a size that varies, and causes no new compilation.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        sizes = [name for name, kind in function.__annotations__.items() if kind is tl.int64]
        self.compiled = triton.jit(function, do_not_specialize=sizes)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return functools.partial(self.launch, grid)

    def over(self, count: int) -> Callable[..., None]:
        """For a kernel that starts with `items(count, BLOCK)`."""
        return functools.partial(
            self.launch, (triton.cdiv(count, ITEMS),), count=count, BLOCK=ITEMS
        )

    def launch(self, grid: tuple[int, ...], first: Tensor, *others: Any, **named: Any) -> None:
        if 0 in grid:
            return
        if first.is_cuda and not triton.knobs.runtime.interpret:
            self.compiled[grid](first, *others, **OPTIONS, **named)
        else:
            interpret(self.compiled.fn, grid, (first, *others), named)


def block_of(size: int, least: int = 1, most: int = 2**20) -> int:
    """The power of two that covers `size`, within limits."""
    return max(least, min(most, 1 << max(size - 1, 0).bit_length()))


def kept(marks: Tensor) -> Tensor:
    """The scan between counting and emitting: the flat place of each mark that is not 0."""
    return marks.ravel().nonzero().ravel()


def new_fault(like: Tensor) -> Tensor:
    """A cell for `report`."""
    return like.new_full((1,), _CLEAR, dtype=torch.int64)


def row_at(fault: Tensor) -> int:
    return NO_FAULT if (row := int(fault)) == _CLEAR else row


@triton.jit
def report(fault: tl.tensor, rows: tl.tensor, is_bad: tl.tensor) -> None:
    """Keep the least row at fault."""
    tl.atomic_min(fault + tl.zeros_like(rows), rows.to(tl.int64), is_bad, sem="relaxed")


@triton.jit
def items(count: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """This program's share of `range(count)`, and which of those exist."""
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return places, places < count


@triton.jit
def load_rows(
    matrix: tl.tensor, rows: tl.tensor, is_live: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """`matrix[rows, columns]`, with zeros for dead rows and past the width."""
    places = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    return tl.load(matrix + places, is_live[:, None] & (columns < WIDTH)[None, :], 0)


@triton.jit
def store_rows(
    matrix: tl.tensor,
    rows: tl.tensor,
    is_live: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    values: tl.tensor,
) -> None:
    places = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    tl.store(matrix + places, values, is_live[:, None] & (columns < WIDTH)[None, :])
