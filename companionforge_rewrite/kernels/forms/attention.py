"""SparseWindowAttention: each form's way to its windows."""

import math
from typing import Any

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.backend import Tensor
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.forms.checks import check_distinct, checked
from companionforge_rewrite.kernels.forms.masks import check_mask


def indexed(call: Call[Any], query: Tensor, key: Tensor, value: Tensor, windows: Tensor) -> None:
    _attend(call, checked(call, "windows", windows, len(query)))


def keyed(call: Call[Any], query: Tensor, key: Tensor, value: Tensor, groups: Tensor) -> None:
    if call.attributes["last_digit"] == "slot":
        check_distinct(call, "window and slot", groups)
        groups = call.backend.arrays.asarray(groups[:, :-1], copy=True)
    _attend(call, _windows(call, groups))


def coordinate(call: Call[Any], query: Tensor, key: Tensor, value: Tensor, coords: Tensor) -> None:
    batch_column, window, shift = (call.attributes[n] for n in ("batch_column", "window", "shift"))
    _attend(call, _windows(call, call.backend.coarsen(coords, batch_column, window, shift)))


def _windows(call: Call[Any], groups: Tensor) -> Tensor:
    firsts = call.backend.first_equal_rows(groups)
    if (most := call.attributes.get("max_window")) is not None and len(firsts) > most:
        sizes = call.backend.arrays.bincount(firsts)
        if (size := int(sizes[row := int(sizes.argmax())])) > most:
            raise InputError(
                f"the window of row {row} has {size} rows, more than max_window={most}"
            )
    if call.attributes["keep_windows"]:
        call.output(1, firsts.shape)[:] = firsts
    return firsts


def _attend(call: Call[Any], firsts: Tensor) -> None:
    if (scale := call.attributes["scale"]) is None:
        scale = max(call.inputs[0].shape[2], 1) ** -0.5
    is_mask_finite = math.isfinite(call.attributes["mask_value"])
    log_totals = call.backend.attend(call, firsts, scale, is_mask_finite)
    if is_mask_finite:
        check_mask(call, scale, firsts, log_totals)
