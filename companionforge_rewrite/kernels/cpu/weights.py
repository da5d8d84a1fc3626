"""A convolution's weight as right matrices for the micro-kernel, end to end."""

import numpy as np

from companionforge_rewrite.kernels.backend import NO_FAULT, Family
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.cpu.halves import widen
from companionforge_rewrite.kernels.cpu.jit import Array, entry, inline, native
from companionforge_rewrite.kernels.cpu.matmul import PANEL, panel_offset
from companionforge_rewrite.kernels.cpu.parallel import Threads, parallel_for
from companionforge_rewrite.kernels.cpu.simd import aligned_zeros, round_up


def pack_weights(call: Call[Threads], weight: Array, family: Family | None) -> Array:
    """An `[in, out]` matrix for each tap, or the sum of those in each slot of each child."""
    threads, (out_channels, k0, k1, k2, in_channels) = call.context, weight.shape
    by_tap = widen(weight, threads).reshape(out_channels, taps := k0 * k1 * k2, in_channels)
    if family is None:
        return _pack(threads, by_tap, np.arange(taps)[None], taps)
    return _pack(threads, by_tap, family.slots, family.columns.shape[1])


@inline
def matrix_size(in_channels: int, out_channels: int) -> int:
    return in_channels * round_up(out_channels, PANEL)


@native
def _pack_matrix(number: int, weight: Array, slots: Array, slot_count: int, weights: Array) -> int:
    out_channels, taps, in_channels = weight.shape
    matrix = weights[number * matrix_size(in_channels, out_channels) :]
    for tap in range(taps):
        if slots[number // slot_count, tap] == number % slot_count:
            for column in range(out_channels):
                for row in range(in_channels):
                    matrix[panel_offset(row, column, in_channels)] += weight[column, tap, row]
    return NO_FAULT


@entry
def _pack(threads: Threads, weight: Array, slots: Array, slot_count: int) -> Array:
    (out_channels, _, in_channels), count = weight.shape, len(slots) * slot_count
    weights = aligned_zeros(count * matrix_size(in_channels, out_channels))
    parallel_for(threads, _pack_matrix, count, (weight, slots, slot_count, weights))
    return weights
