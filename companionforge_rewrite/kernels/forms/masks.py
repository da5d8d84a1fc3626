"""Whether a finite mask really kept the original's windows apart."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.backend import Tensor
from companionforge_rewrite.kernels.call import Call

Array = npt.NDArray[Any]

# The log of the weight that other windows may have in all: a few roundings of a float32.
_NEGLIGIBLE = math.log(1e-6)
_SCORES_AT_ONCE = 1 << 22


def check_mask(call: Call[Any], scale: float, firsts: Tensor, log_totals: Tensor) -> None:
    """Refuse scores at which the original gave weight to another window's rows."""
    mask_value, is_additive = call.attributes["mask_value"], call.attributes["mask_mode"] == "add"
    slack = log_totals + (_NEGLIGIBLE - mask_value)
    # Writing the mask over a score is adding it to a score of zero.
    suspects = call.backend.find_suspects(call, firsts, scale if is_additive else 0.0, slack)
    if not suspects.any():
        return
    query, key, firsts, slack, suspects = map(
        call.backend.on_host, (*call.inputs[:2], firsts, slack, suspects)
    )
    for head in np.flatnonzero(suspects.any(axis=0)):
        rows = np.flatnonzero(suspects[:, head])
        if is_additive:
            foreign = _foreign_log_totals(query[:, head], key[:, head], scale, firsts, rows)
            rows = rows[foreign > slack[rows, head]]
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
            scores = query[chunk].astype(np.float64) @ keys
            # A key that is not finite belongs to its own window alone.
            scores[(firsts[chunk, None] == firsts) | ~np.isfinite(scores)] = -np.inf
            peaks = scores.max(axis=1, keepdims=True)
            totals.append(peaks[:, 0] + np.log(np.exp(scores - peaks).sum(axis=1)))
    return np.concatenate(totals)
