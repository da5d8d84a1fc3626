"""SparseWindowAttention: each form's way to its windows."""

import math
from dataclasses import replace
from typing import Any

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.backend import Tensor
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.forms.checks import checked
from companionforge_rewrite.kernels.forms.masks import check_mask
from companionforge_rewrite.kernels.forms.repeats import check_equal, refuse_repeat, with_inputs


def indexed(call: Call[Any], query: Tensor, key: Tensor, value: Tensor, windows: Tensor) -> None:
    _attend(call, checked(call, "windows", windows, len(query)))


def keyed(call: Call[Any], query: Tensor, key: Tensor, value: Tensor, groups: Tensor) -> None:
    if call.attributes["last_digit"] == "window":
        _attend(call, _windows(call, groups))
        return
    arrays, owners = call.backend.arrays, call.backend.first_equal_rows(groups)
    is_repeat = owners != arrays.arange(len(groups), device=groups.device)
    if is_repeat.any():
        _attend_by_slot(call, groups, owners, is_repeat)
    else:
        _attend(call, _windows(call, arrays.asarray(groups[:, :-1], copy=True)))


def _attend_by_slot(call: Call[Any], groups: Tensor, owners: Tensor, is_repeat: Tensor) -> None:
    """Attend among the first rows of the slots. The others get what the `owners` of theirs do."""
    arrays, layer, noun = call.backend.arrays, call.inputs[:3], "window and slot"
    if call.attributes["repeats"] == "error":
        refuse_repeat(call, noun, groups, int(arrays.where(is_repeat)[0][0]))
    for values in layer:
        check_equal(call, noun, groups, values)
    (rows,), outputs = arrays.where(~is_repeat), {}

    def allocate(index: int, shape: tuple[int, ...], dtype: Any) -> Tensor:
        outputs[index] = arrays.empty(shape, dtype=dtype, device=groups.device)
        return outputs[index]

    once = replace(with_inputs(call, *(values[rows] for values in layer)), _allocate=allocate)
    _attend(once, _windows(once, arrays.asarray(groups[:, :-1][rows], copy=True)))
    places = ((~is_repeat).cumsum(0) - 1)[owners]
    call.output(0, layer[2].shape)[:] = outputs[0][places]
    if call.attributes["keep_windows"]:
        call.output(1, owners.shape)[:] = rows[outputs[1][places]]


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
