"""SparseWindowAttention: each form's way to its windows."""

import math

import numpy as np

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.attention_blocks import attend
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.groups import check_distinct, first_equal_rows
from companionforge_rewrite.kernels.halves import FLOAT32, widen
from companionforge_rewrite.kernels.jit import Array
from companionforge_rewrite.kernels.masks import check_mask
from companionforge_rewrite.kernels.voxels import coarsen


def keyed(call: Call, query: Array, key: Array, value: Array, groups: Array) -> None:
    if call.attributes["last_digit"] == "slot":
        check_distinct("window and slot", groups)
        groups = groups[:, :-1].copy()
    _attend(call, query, key, value, groups)


def coordinate(call: Call, query: Array, key: Array, value: Array, coords: Array) -> None:
    attributes = call.attributes
    cells = coarsen(coords, attributes["batch_column"], attributes["window"], attributes["shift"])
    _attend(call, query, key, value, cells)


def _attend(call: Call, query: Array, key: Array, value: Array, groups: Array) -> None:
    threads, scale, mask_value = (
        call.threads,
        call.attributes["scale"],
        call.attributes["mask_value"],
    )
    rows, heads, head_channels = query.shape
    if scale is None:
        scale = max(head_channels, 1) ** -0.5
    query, key, value = widen(query, threads), widen(key, threads), widen(value, threads)
    firsts = first_equal_rows(groups)
    if (most := call.attributes.get("max_window")) is not None and rows > most:
        sizes = np.bincount(firsts)
        if sizes[row := sizes.argmax()] > most:
            raise InputError(
                f"the window of row {row} has {sizes[row]} rows, more than max_window={most}"
            )
    finite_mask = math.isfinite(mask_value)
    log_totals = np.empty((rows if finite_mask else 0, heads), FLOAT32)
    output = call.float32_output(0, value.shape)
    attend(threads, (query, key, value, output, log_totals, scale), firsts)
    if finite_mask:
        additive = call.attributes["mask_mode"] == "add"
        check_mask(threads, query, key, scale, firsts, log_totals, mask_value, additive)
