"""The one comparison of a result with what it should be."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

# Some tens of roundings for the narrow types. float64 results may have passed through float32.
TOLERANCES = {"float64": 1e-4, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.name in TOLERANCES


def tolerance_for(dtypes: Iterable[np.dtype[Any]]) -> float:
    """The tolerance of the narrowest float that a result has passed through."""
    return max([TOLERANCES["float32"], *(TOLERANCES.get(dtype.name, 0) for dtype in dtypes)])


def typical_size(array: Array) -> float:
    """A magnitude that an outlier, such as a mask's -1e9, does not inflate."""
    sizes = np.abs(array[np.isfinite(array) & (array != 0)], dtype=np.float64)
    return min(float(sizes.mean()), 8 * float(np.median(sizes))) if len(sizes) else 1.0


@dataclass(frozen=True)
class Comparison:
    """`error` is the largest of `|actual - expected| / (|expected| + the typical size)`.

    `compared` counts the elements that are evidence, which NaN and infinity are not.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    compared: int
    tolerance: float
    error: float | None = None  # of the finite floats, where shapes agree
    absolute_error: float | None = None
    difference: str | None = None  # in words, if it is beyond the tolerance
    all_zero: bool = False  # whether the floats compared are, as after a ReLU that nothing passes


def compare(name: str, actual: Array, expected: Array, tolerance: float) -> Comparison:
    """Floats must agree within `tolerance`, and all else exactly. NaN matches only NaN."""
    tolerance = tolerance if is_float(expected.dtype) else 0.0
    subject = (name, expected.dtype.name, expected.shape)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        found, wanted = (f"{x.dtype}{list(x.shape)}" for x in (actual, expected))
        return Comparison(*subject, 0, tolerance, difference=f"{name} is {found}, not {wanted}")
    agrees, compared, error, absolute_error = actual == expected, expected.size, None, None
    all_zero = False
    if is_float(expected.dtype):
        left, right = actual.astype(np.float64), expected.astype(np.float64)
        finite = np.isfinite(left) & np.isfinite(right)
        gaps = np.abs(left[finite] - right[finite])
        errors = gaps / (np.abs(right[finite]) + typical_size(right))
        agrees = np.asarray(agrees | (np.isnan(left) & np.isnan(right)))
        agrees[finite] = errors <= tolerance
        compared, all_zero = len(gaps), len(gaps) > 0 and not right[finite].any()
        error, absolute_error = float(errors.max(initial=0)), float(gaps.max(initial=0))
    elif expected.dtype.kind in "iu":
        absolute_error = float(np.abs(actual.astype(np.float64) - expected).max(initial=0))
    difference = None
    if not agrees.all():
        place = first_place(~agrees)
        difference = (
            f"{name}{list(place)} is {actual[place]!s}, not {expected[place]!s}, and "
            f"{np.sum(~agrees)} of {agrees.size} elements differ"
        )
    return Comparison(*subject, compared, tolerance, error, absolute_error, difference, all_zero)


def first_place(mask: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(mask), mask.shape)))
