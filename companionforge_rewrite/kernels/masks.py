"""Whether a finite mask really kept the original's windows apart."""

import math

import numpy as np

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.jit import NO_FAULT, Array, entry, native
from companionforge_rewrite.kernels.parallel import Threads, parallel_for
from companionforge_rewrite.kernels.simd import ceil_div

# The log of the weight that other windows may have in all: a few roundings of a float32.
_NEGLIGIBLE = math.log(1e-6)
_CHUNK = 256
_SCORES_AT_ONCE = 1 << 22


def check_mask(
    threads: Threads,
    query: Array,
    key: Array,
    scale: float,
    firsts: Array,
    log_totals: Array,
    mask_value: float,
    additive: bool,
) -> None:
    """Refuse scores at which the original gave weight to another window's rows."""
    # Writing the mask over a score is adding it to a score of zero.
    factor = scale if additive else 0.0
    suspects = np.empty(log_totals.shape, np.bool_)
    if not _find_suspects(threads, query, key, factor, firsts, log_totals, mask_value, suspects):
        return
    for head in np.flatnonzero(suspects.any(axis=0)):
        rows = np.flatnonzero(suspects[:, head])
        if additive:
            foreign = _foreign_log_totals(query[:, head], key[:, head], scale, firsts, rows)
            rows = rows[foreign + mask_value - log_totals[rows, head] > _NEGLIGIBLE]
        if len(rows):
            raise InputError(
                f"the scores of row {rows[0]}, head {head}, overcome mask_value={mask_value:g}: "
                "the original attends to other windows there"
            )


def _foreign_log_totals(
    query: Array, key: Array, scale: float, firsts: Array, rows: Array
) -> Array:
    """For each of `rows`, the log of the sum of `exp(score)` over the rows of other windows."""
    keys = key.astype(np.float64).T * scale
    totals = []
    with np.errstate(all="ignore"):
        for chunk in np.array_split(rows, math.ceil(len(rows) * len(key) / _SCORES_AT_ONCE)):
            scores = query[chunk] @ keys
            # A key that is not finite belongs to its own window alone.
            scores[(firsts[chunk, None] == firsts) | ~np.isfinite(scores)] = -np.inf
            peaks = scores.max(axis=1, keepdims=True)
            totals.append(peaks[:, 0] + np.log(np.exp(scores - peaks).sum(axis=1)))
    return np.concatenate(totals)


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
    log_totals: Array,
    mask_value: float,
    suspects: Array,
) -> bool:
    """Mark the rows and heads that `|score| <= |factor| |query| |key|` does not clear."""
    rows, heads = log_totals.shape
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
    found = False
    for row in range(rows):
        masked = mask_value + np.log(rows - sizes[firsts[row]])  # -inf for a lone window
        for head in range(heads):
            bound = masked + abs(factor) * query_norms[row, head] * longest_keys[head]
            own = log_totals[row, head]
            suspects[row, head] = math.isfinite(own) and bound - own > _NEGLIGIBLE
            found |= suspects[row, head]
    return found
