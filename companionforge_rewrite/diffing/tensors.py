"""Comparing tensors a block at a time, so that their size does not matter."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from companionforge_rewrite.files import blocks


def bits_of(block: np.ndarray, dtype: ir.DataType) -> np.ndarray:
    """Each element's bits. One of under 8 bits gets a byte to itself."""
    if dtype.bitwidth < 8:
        return block.view(np.uint8) & np.uint8(2**dtype.bitwidth - 1)
    return block.view(f"u{block.itemsize}" if block.itemsize <= 8 else f"V{block.itemsize}")


@dataclass(frozen=True)
class Tolerance:
    """A value may move by `absolute + relative * abs(before)`."""

    absolute: float
    relative: float


@dataclass(frozen=True)
class Gap:
    """How two tensors of one type differ."""

    count: int  # of the elements that do, beyond the tolerance
    largest: float  # infinite where only one side is NaN
    index: tuple[int, ...]  # of the largest


def measure(
    before: ir.TensorProtocol, after: ir.TensorProtocol, tolerance: Tolerance | None
) -> Gap:
    """Compare numbers. With no tolerance, any bit counts: the sign of a zero too."""
    count, largest, place, end = 0, -1.0, 0, 0
    for old, new in zip(blocks(before), blocks(after), strict=True):
        start, end = end, end + len(old)
        differs = bits_of(old, before.dtype) != bits_of(new, after.dtype)
        if not differs.any():
            continue
        with np.errstate(all="ignore"):
            distance = _distance(old, new)
            if tolerance is not None:
                allowed = tolerance.absolute + tolerance.relative * np.abs(_wide(old))
                differs &= (distance > allowed) | np.isinf(distance)
        count += int(np.count_nonzero(differs))
        distance[~differs] = -1
        if distance[worst := int(distance.argmax())] > largest:
            largest, place = float(distance[worst]), start + worst
    index = np.unravel_index(place, before.shape.numpy()) if count else ()
    return Gap(count, max(largest, 0.0), tuple(map(int, index)))


def _wide(block: np.ndarray) -> np.ndarray:
    return block.astype(np.complex128 if block.dtype.kind == "c" else np.float64)


def _distance(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    if old.dtype.kind in "iu":
        # Large neighbours are one float64, and their signed difference may overflow.
        return _wide(
            np.maximum(old, new).astype(np.uint64) - np.minimum(old, new).astype(np.uint64)
        )
    first, second = _wide(old), _wide(new)
    distance: np.ndarray = np.abs(second - first)
    if (undefined := np.isnan(distance)).any():
        distance[undefined] = np.inf
        distance[np.isnan(first) & np.isnan(second)] = 0
    return distance
