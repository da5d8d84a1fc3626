"""The refusals that several ops share."""

from typing import Any

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.backend import NO_FAULT, Tensor, Triple
from companionforge_rewrite.kernels.call import Call


def checked(call: Call[Any], name: str, indices: Tensor, length: int, noun: str = "rows") -> Tensor:
    """`indices` as int64 from 0 to below `length`. A negative one counts from the end."""
    wrapped, row = call.backend.wrap_indices(indices, length)
    if row != NO_FAULT:
        raise InputError(
            f"row {row} of {name} has index {int(indices[row])}, but there are {length} {noun}"
        )
    return wrapped


def check_limits(call: Call[Any], name: str, coords: Tensor, least: Triple | None = None) -> None:
    lower, upper = call.attributes["lower"], call.attributes["upper"]
    if lower is None:
        return
    if (row := call.backend.first_outside(coords, least or lower, upper)) != NO_FAULT:
        raise InputError(
            f"row {row} of {name} is {coords[row].tolist()}, outside the grid from "
            f"lower={list(lower)} to upper={list(upper)}"
        )
