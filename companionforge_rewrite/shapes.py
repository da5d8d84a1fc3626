"""Checking shapes in a rule's condition."""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence

import onnx_ir as ir
from onnxscript.rewriter._basics import MatchFailureError

Dim = int | ir.SymbolicDim


def check_shape(
    bindings: MutableMapping[str, Dim], value: ir.Value, shape: Sequence[str | int]
) -> None:
    """Raise MatchFailureError unless `value` has this shape.

    A number must be matched exactly. A name is bound in `bindings` on first sight, and must be
    matched from then on. An unknown size equals nothing, not even another unknown one. A failed
    check binds nothing.
    """
    subject = repr(value.name) if value.name else "an operand"
    if value.shape is None:
        raise MatchFailureError(f"the shape of {subject} is unknown", value)
    if len(value.shape) != len(shape):
        wanted = ", ".join(map(str, shape))
        raise MatchFailureError(
            f"{subject} has rank {len(value.shape)}, not the shape [{wanted}]", value
        )
    bound = dict(bindings)
    for axis, (actual, dim) in enumerate(zip(value.shape, shape, strict=True)):
        if isinstance(dim, str) and dim not in bound:
            bound[dim] = actual
            continue
        expected = bound[dim] if isinstance(dim, str) else dim
        if _size(actual) is None or _size(actual) != _size(expected):
            label = f"{dim} = " if isinstance(dim, str) else ""
            raise MatchFailureError(
                f"dimension {axis} of {subject} is {_show(actual)}, not {label}{_show(expected)}",
                value,
            )
    bindings.update(bound)


def _size(dim: Dim) -> int | str | None:
    if isinstance(dim, ir.SymbolicDim):
        return dim.value or None
    return dim if dim >= 0 else None  # some exporters write -1 for an unknown size


def _show(dim: Dim) -> str:
    return "unknown" if _size(dim) is None else str(_size(dim))
