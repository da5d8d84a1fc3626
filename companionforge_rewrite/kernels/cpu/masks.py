"""Bounding the scores that a finite mask had to hide."""

import math

import numpy as np

from companionforge_rewrite.kernels.backend import NO_FAULT
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.cpu.halves import widen
from companionforge_rewrite.kernels.cpu.jit import Array, entry, native
from companionforge_rewrite.kernels.cpu.parallel import Threads, parallel_for
from companionforge_rewrite.kernels.cpu.simd import ceil_div

_CHUNK = 256


def find_suspects(call: Call[Threads], firsts: Array, factor: float, slack: Array) -> Array:
    threads, suspects = call.context, np.empty(slack.shape, np.bool_)
    query, key = widen(call.inputs[0], threads), widen(call.inputs[1], threads)
    _find_suspects(threads, query, key, factor, firsts, slack, suspects)
    return suspects


def _norms(chunk: int, vectors: Array, norms: Array) -> int:
    rows, heads, channels = vectors.shape
    for row in range(chunk * _CHUNK, min((chunk + 1) * _CHUNK, rows)):
        for head in range(heads):
            vector, squares = vectors[row, head], 0.0
            for channel in range(channels):
                squares += float(vector[channel]) * float(vector[channel])
            norms[row, head] = math.sqrt(squares)
    return NO_FAULT


_vectorised_norms = native(_norms, fastmath={"reassoc", "contract"})


@entry
def _find_suspects(
    threads: Threads,
    query: Array,
    key: Array,
    factor: float,
    firsts: Array,
    slack: Array,
    suspects: Array,
) -> None:
    """Mark the rows and heads that `|score| <= |factor| |query| |key|` does not clear."""
    rows, heads = slack.shape
    query_norms, key_norms = np.zeros((rows, heads)), np.zeros((rows, heads))
    if factor:
        parallel_for(threads, _vectorised_norms, ceil_div(rows, _CHUNK), (query, query_norms))
        parallel_for(threads, _vectorised_norms, ceil_div(rows, _CHUNK), (key, key_norms))
    sizes, longest_keys = np.zeros(rows, np.int64), np.zeros(heads)
    for row in range(rows):
        sizes[firsts[row]] += 1
        for head in range(heads):
            if longest_keys[head] < key_norms[row, head] < math.inf:
                longest_keys[head] = key_norms[row, head]
    for row in range(rows):
        foreign = np.log(rows - sizes[firsts[row]])  # -inf for a lone window
        for head in range(heads):
            bound = foreign + abs(factor) * query_norms[row, head] * longest_keys[head]
            suspects[row, head] = math.isfinite(slack[row, head]) and bound > slack[row, head]
