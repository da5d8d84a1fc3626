"""Finding rows by their keys or voxels, in a hash table with linear probing.

A slot holds only a row's number, and a probe compares that row's own digits. So voxels need no
packing and no bounds, and one 32-bit compare-and-swap claims a slot.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from companionforge_rewrite.kernels.backend import MISSING, NO_FAULT, Search
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.triton.launching import (
    Kernel,
    block_of,
    items,
    load_rows,
    new_fault,
    report,
    row_at,
)
from companionforge_rewrite.kernels.triton.tensors import Device

_EMPTY = tl.constexpr(MISSING)
_GOLDEN_RATIO = tl.constexpr(0x9E3779B97F4A7C15)


def find(call: Call[Device], search: Search, table: Tensor) -> int:
    keys, queries, steps, period, _, last_wins = search
    slots, homes, fault = _index(keys)
    if (repeat := row_at(fault)) != NO_FAULT and last_wins:
        rows = torch.arange(len(keys), dtype=slots.dtype, device=keys.device)
        slots.scatter_reduce_(0, homes.long(), rows, "amax")
    _probe.over(table.numel())(
        keys,
        queries,
        steps,
        slots,
        table,
        period,
        len(slots) - 1,
        TAPS=len(steps),
        ARE_VOXELS=keys.ndim > 1,
        **_layout(keys),
    )
    return repeat


def first_equal_rows(digits: Tensor) -> Tensor:
    slots, homes, _ = _index(digits)
    return slots[homes]


def _index(keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The slots, with the first row of each key; each row's slot; and the first repeat."""
    rows = len(keys)
    slots = keys.new_full((block_of(4 * rows, most=2**31),), MISSING, dtype=torch.int32)
    homes, repeat = slots.new_empty(rows), new_fault(keys)
    _insert.over(rows)(keys, slots, homes, repeat, len(slots) - 1, **_layout(keys))
    return slots, homes, repeat


def _layout(keys: Tensor) -> dict[str, int]:
    digits = keys.shape[1] if keys.ndim > 1 else 1
    return {"DIGITS": digits, "BLOCK_DIGITS": block_of(digits)}


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    bits *= _GOLDEN_RATIO
    bits = (bits ^ bits >> 32) * _GOLDEN_RATIO
    return bits ^ bits >> 32


@triton.jit
def _first_slot(digits: tl.tensor, columns: tl.tensor, last_slot: tl.tensor) -> tl.tensor:
    factors = _scramble(columns.to(tl.uint64) + 1) | 1
    digest = _scramble(tl.sum(digits.to(tl.uint64) * factors[None, :], 1))
    return digest.to(tl.int64) & last_slot


@triton.jit
def _are_equal(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.max((left != right).to(tl.int32), 1) == 0


@Kernel
def _insert(
    keys: tl.tensor,
    slots: tl.tensor,
    homes: tl.tensor,
    repeat: tl.tensor,
    last_slot: tl.int64,
    count: tl.int64,
    DIGITS: tl.constexpr,
    BLOCK_DIGITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, is_live = items(count, BLOCK)
    rows, columns = rows.to(tl.int32), tl.arange(0, BLOCK_DIGITS)
    digits = load_rows(keys, rows, is_live, columns, DIGITS).to(tl.int64)
    slot, is_probing = _first_slot(digits, columns, last_slot), is_live
    while tl.max(is_probing.to(tl.int32)) != 0:
        # A compare-and-swap takes no mask, so idle lanes expect what no slot holds.
        expected = tl.where(is_probing, _EMPTY, _EMPTY - 1)
        owner = tl.atomic_cas(slots + slot, expected, rows, sem="relaxed")
        is_probing &= owner != _EMPTY
        is_equal = is_probing & _are_equal(
            digits, load_rows(keys, owner, is_probing, columns, DIGITS)
        )
        # The first two rows with a key meet here in either order, so the least fault is the second.
        owner = tl.atomic_min(slots + slot, rows, is_equal, sem="relaxed")
        report(repeat, tl.maximum(owner, rows), is_equal)
        is_probing &= ~is_equal
        slot = (slot + is_probing.to(tl.int64)) & last_slot
    tl.store(homes + rows, slot, is_live)


@Kernel
def _probe(
    keys: tl.tensor,
    queries: tl.tensor,
    steps: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    period: tl.int64,
    last_slot: tl.int64,
    count: tl.int64,
    TAPS: tl.constexpr,
    ARE_VOXELS: tl.constexpr,
    DIGITS: tl.constexpr,
    BLOCK_DIGITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    places, is_live = items(count, BLOCK)
    columns, is_probing = tl.arange(0, BLOCK_DIGITS), is_live
    origin = load_rows(queries, places // TAPS, is_live, columns, DIGITS).to(tl.int64)
    step = load_rows(steps, places % TAPS, is_live, columns, DIGITS)
    digits = origin + step
    if ARE_VOXELS:
        is_probing &= _are_equal(digits < origin, step < 0)  # or else the sum overflowed
    else:
        digits = tl.where(digits < 0, digits + period, digits)
    slot, found = _first_slot(digits, columns, last_slot), tl.full((BLOCK,), _EMPTY, tl.int32)
    while tl.max(is_probing.to(tl.int32)) != 0:
        owner = tl.load(slots + slot, is_probing, _EMPTY)
        is_probing &= owner != _EMPTY
        is_equal = _are_equal(digits, load_rows(keys, owner, is_probing, columns, DIGITS))
        found = tl.where(is_probing & is_equal, owner, found)
        is_probing &= ~is_equal
        slot = (slot + 1) & last_slot
    tl.store(table + places, found, is_live)
