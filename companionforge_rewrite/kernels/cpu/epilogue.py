"""A convolution's activation and residual, applied as its sums are written out."""

from typing import NamedTuple

import numpy as np

from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.cpu.halves import widen
from companionforge_rewrite.kernels.cpu.jit import Array, inline
from companionforge_rewrite.kernels.cpu.parallel import Threads
from companionforge_rewrite.kernels.cpu.simd import (
    LANES,
    Vector,
    add,
    divide,
    exp,
    load,
    load_part,
    store,
    store_part,
    subtract,
    times,
    where_negative,
    zeros,
)
from companionforge_rewrite.registry.conv import ACTIVATIONS

_NONE, _RELU, _LEAKY_RELU, _SIGMOID = map(
    ACTIVATIONS.index, ("none", "relu", "leaky_relu", "sigmoid")
)
_NO_RESIDUAL = np.empty((0, 0), np.float32)


class Finish(NamedTuple):
    activation: int
    slope: float
    residual: Array  # with no rows if there is none
    is_residual_last: bool


def finish_of(call: Call[Threads]) -> tuple[int, float, Array, bool]:
    activation, slope, residual, is_last = call.epilogue()
    wide = _NO_RESIDUAL if residual is None else widen(residual, call.context)
    return ACTIVATIONS.index(activation), slope, wide, is_last


@inline
def _activated(finish: Finish, x: Vector) -> Vector:
    if finish.activation == _NONE:
        return x
    if finish.activation == _RELU:
        return where_negative(x, 0.0, x)
    if finish.activation == _LEAKY_RELU:
        return where_negative(x, times(x, finish.slope), x)
    small = exp(where_negative(x, x, subtract(0.0, x)))
    sigmoid = divide(where_negative(x, small, 1.0), add(small, 1.0))
    return sigmoid if finish.activation == _SIGMOID else times(x, sigmoid)


@inline
def _finished(finish: Finish, sums: Vector, residual: Vector) -> Vector:
    if finish.is_residual_last:
        return add(_activated(finish, sums), residual)
    return _activated(finish, add(sums, residual))


@inline
def finish_row(finish: Finish, sums: Array, start: int, output: Array, row: int) -> None:
    """`sums` is padded to whole registers."""
    channels, has_residual = output.shape[1], len(finish.residual) > 0
    target, whole = row * channels, channels - channels % LANES
    for i in range(0, whole, LANES):
        residual = load(finish.residual, target + i, LANES) if has_residual else zeros(LANES)
        store(output, target + i, _finished(finish, load(sums, start + i, LANES), residual))
    if whole < channels:
        target, rest = target + whole, channels - whole
        residual = load_part(finish.residual, target, rest) if has_residual else zeros(LANES)
        store_part(
            output, target, rest, _finished(finish, load(sums, start + whole, LANES), residual)
        )
