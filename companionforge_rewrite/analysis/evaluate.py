"""Working out terms that read no data, for all values of their variables at once."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import FLOAT_OPS, extents
from companionforge_rewrite.analysis.terms import Expr
from companionforge_rewrite.files import ComputedTensor

# In elements. Each step of a formula takes an int64 for each.
_TILE = 2**19


def static_shape(axes: Sequence[Expr]) -> tuple[int, ...] | None:
    """The extents of these variables, if all are numbers."""
    sizes = extents(axes)
    return sizes if all(isinstance(size, int) for size in sizes) else None  # type: ignore[return-value]


def can_evaluate(expr: Expr) -> bool:
    unknown = t.Size | t.Sum | t.Accumulated
    if t.reads_data(expr) or any(isinstance(e, unknown) for e in t.find(t.Term, expr)):
        return False
    return all(operation.op in FLOAT_OPS for operation in t.find(t.Apply, expr))


def evaluate(expr: Expr, axes: Sequence[Expr], rows: slice | None = None) -> npt.NDArray[Any]:
    """An array with one axis per variable. `expr` must pass `can_evaluate`.

    With `rows`, it is only that stretch of the first axis.
    """
    shape = static_shape(axes)
    assert shape is not None
    starts = [0] * len(shape)
    if rows is not None:
        starts[0], shape = rows.start, (rows.stop - rows.start, *shape[1:])
    terms = t.find(t.Term, expr)
    held: dict[Hashable, npt.NDArray[Any]] = {}

    def within(tile: tuple[slice, ...]) -> npt.NDArray[Any]:
        sides = zip(starts, tile, strict=True)
        places = np.ix_(*(start + np.arange(side.start, side.stop) for start, side in sides))
        done: dict[Any, Any] = dict(zip(axes, places, strict=True))

        def of(part: Expr) -> Any:
            if isinstance(part, t.Term):
                return done[part]
            return part if isinstance(part, float) or t.fits(part) else np.array(part, object)

        with np.errstate(all="ignore"):
            for term in terms:
                if term not in done:
                    found = _evaluate(term, of, held)
                    done[term] = np.asarray(found, object if type(found) is int else None)
        return _narrowed(of(expr))

    first, *others = _tiles(tuple(slice(0, size) for size in shape))
    corner = within(first)
    if not others:
        return np.broadcast_to(corner, shape)
    result = np.empty(shape, corner.dtype)
    result[first] = corner
    for tile in others:
        result[tile] = within(tile)
    return result


def _tiles(box: tuple[slice, ...]) -> list[tuple[slice, ...]]:
    """Halves of the longest side, so that a tile of a transpose also reads little of its source."""
    lengths = [side.stop - side.start for side in box]
    if math.prod(lengths) <= _TILE:
        return [box]
    axis = lengths.index(max(lengths))
    start, middle, stop = box[axis].start, box[axis].start + lengths[axis] // 2, box[axis].stop
    halves = slice(start, middle), slice(middle, stop)
    return [tile for half in halves for tile in _tiles((*box[:axis], half, *box[axis + 1 :]))]


def _elements(tensor: Any, index: list[Any], held: dict[Hashable, Any]) -> Any:
    """Read no more of a weight than it takes. `held` keeps what is slow to read again."""
    # An index is out of range only in the arm of a choice that is not taken.
    if not tensor.size:
        return np.zeros((), tensor.dtype.numpy())
    index = [np.clip(i, 0, n - 1) for i, n in zip(index, tensor.shape.numpy(), strict=True)]
    if isinstance(tensor, ir.ExternalTensor):  # mapped anew, so that its pages are let go
        return np.asarray(tensor.numpy()[tuple(index)])
    key, read = (id(tensor), 0, 0), tensor.numpy
    if isinstance(tensor, ComputedTensor):
        start, stop = int(index[0].min()), int(index[0].max()) + 1
        key, read = (id(tensor), start, stop), functools.partial(tensor.rows, slice(start, stop))
        index[0] = index[0] - start
    if key not in held:
        held[key] = read()
    return np.asarray(held[key][tuple(index)])


def _evaluate(term: t.Term, of: Any, held: dict[Hashable, Any]) -> Any:
    match term:
        case t.Load(value, index):
            found = _elements(value.const_value, [_narrowed(of(digit)) for digit in index], held)
            return found.astype(_holder(term)) if found.dtype.kind in "biu" else found
        case t.Poly(summands):
            holder = _holder(term, *term.children, *(count for _, count in summands))
            return sum(
                math.prod((np.asarray(of(f)).astype(holder) for f in factors), start=count)
                for factors, count in summands
            )
        case t.Quotient(dividend, divisor):
            return of(dividend) // of(divisor)
        case t.Remainder(dividend, divisor) | t.Position(dividend, divisor):
            return of(dividend) % of(divisor)
        case t.Maximum(first, second):
            return np.maximum(of(first), of(second))
        case t.Wrap(operand, dtype):
            return _narrowed(of(operand)).astype(dtype.numpy()).astype(_holder(term))
        case t.Select(condition, then, otherwise):
            return np.where(of(condition), of(then), of(otherwise))
        case t.AtLeastZero(operand):
            return of(operand) >= 0
        case t.IsZero(operand) | t.Not(operand):
            return of(operand) == 0
        case t.All(conditions):
            return functools.reduce(np.logical_and, map(of, conditions))
        case t.Apply(op, dtype, operands):
            # A Cast that widens is no part of a formula, so an operand may be narrower.
            arrays = (np.asarray(of(x), None if op == "Cast" else dtype.numpy()) for x in operands)
            return np.asarray(FLOAT_OPS[op](*arrays)).astype(dtype.numpy())
    raise AssertionError(f"{term} is not constant")


def _holder(*exprs: Expr) -> type:
    """Integers in formulas do not overflow, so those that int64 may not hold are Python's."""
    return np.int64 if t.fits(*exprs) else object


def _narrowed(numbers: Any) -> npt.NDArray[Any]:
    array = np.asarray(numbers)
    return np.asarray(as_int64(numbers), np.int64) if array.dtype == object else array


def as_int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63
