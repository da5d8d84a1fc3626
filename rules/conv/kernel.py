"""A kernel's geometry, and its weight in spconv's layout."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from companionforge_rewrite import MatchFailureError
from companionforge_rewrite.analysis import Glue
from companionforge_rewrite.analysis.algebra import variable
from companionforge_rewrite.analysis.terms import Load

from ..lookup.offsets import Offset, without_batch


@dataclass(frozen=True)
class Kernel:
    """Offsets that fill a box, and the tap that holds each of its cells."""

    shape: list[int]
    order: list[int]
    attributes: dict[str, Any]

    @classmethod
    def of(cls, offsets: Sequence[Offset], batch_column: int | None = None) -> Kernel:
        batch_column, offsets = without_batch(offsets, batch_column)
        axes = [sorted(set(column)) for column in zip(*offsets, strict=True)]
        gaps = [{b - a for a, b in itertools.pairwise(axis)} or {1} for axis in axes]
        if sorted(offsets) != list(itertools.product(*axes)) or any(len(gap) > 1 for gap in gaps):
            raise MatchFailureError("the offsets do not fill an evenly spaced box, each once")
        return cls(
            [len(axis) for axis in axes],
            sorted(range(len(offsets)), key=offsets.__getitem__),
            {
                "batch_column": batch_column,
                "dilation": [gap.pop() for gap in gaps],
                "padding": [-axis[0] for axis in axes],
            },
        )


def kernel_weight(glue: Glue, weight: ir.Value, kernel: Kernel | None = None) -> ir.Value:
    """An [out, taps, in] weight in spconv's layout. Taps of no known geometry lie along `k0`."""
    shape = glue.shape(weight)
    if kernel and kernel.order != sorted(kernel.order):
        out, tap, channel = (variable(f"w{axis}", size) for axis, size in enumerate(shape))
        element = Load(weight, (out, glue.facts.table(np.array(kernel.order), tap), channel))
        weight = glue.like(weight, element, (out, tap, channel))
    return glue.reshape(
        weight, (shape[0], *(kernel.shape if kernel else (shape[1], 1, 1)), shape[2])
    )
