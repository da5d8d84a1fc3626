"""`einsum` as MatMul. onnxruntime's Einsum kills the process on no rows, and rounds integers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from companionforge_rewrite.pytorch.translations.layout import diagonal
from companionforge_rewrite.pytorch.translations.operands import (
    Operand,
    cast,
    count_of,
    dtype_of,
    length_of,
    op,
    reshaped,
    shape_of,
    transposed,
    typed,
)
from companionforge_rewrite.pytorch.translations.reductions import total

Label = str | int  # the axes that "..." stands for are numbered back from -1


class _Factor(NamedTuple):
    value: ir.Value
    labels: list[Label]

    @property
    def sizes(self) -> dict[Label, Any]:
        return dict(zip(self.labels, shape_of(self.value), strict=True))

    def length(self, labels: Sequence[Label]) -> Any:
        return length_of(self.value, *map(self.labels.index, labels))

    def then(self, value: Any, labels: list[Label]) -> _Factor:
        return _Factor(typed(value, self.value.dtype, map(self.sizes.get, labels)), labels)

    def laid_out(self, labels: Sequence[Label | None]) -> Any:
        """With its axes in this order, and one of length 1 for each that it lacks."""
        x = transposed(self.value, [self.labels.index(n) for n in labels if n in self.labels])
        missing = [axis for axis, label in enumerate(labels) if label not in self.labels]
        return op.Unsqueeze(x, missing) if missing else x


def _labels(letters: str, rank: int) -> list[Label]:
    before, dots, after = letters.partition("...")
    return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]


def _without_repeats(x: ir.Value, labels: list[Label]) -> _Factor:
    for label in labels:
        if labels.count(label) > 1:
            first, second, *_ = (axis for axis, own in enumerate(labels) if own == label)
            kept = [*(axis for axis in range(len(labels)) if axis not in (first, second)), first]
            line = typed(diagonal(x, 0, first, second), x.dtype, (shape_of(x)[a] for a in kept))
            return _without_repeats(line, [labels[axis] for axis in kept])
    return _Factor(x, labels)


def _summed_to(x: _Factor, needed: set[Label]) -> _Factor:
    if not (axes := [axis for axis, label in enumerate(x.labels) if label not in needed]):
        return x
    return x.then(total(x.value, axes, dtype=x.value.dtype), [n for n in x.labels if n in needed])


def _product(a: _Factor, b: _Factor, needed: set[Label]) -> _Factor:
    # An axis of length 1 is broadcast, so it takes no part in the product.
    shared = {n for n in a.labels if n in b.labels and (a.sizes[n] == 1) == (b.sizes[n] == 1)}
    a, b = _summed_to(a, needed | shared), _summed_to(b, needed | shared)
    inner = [label for label in a.labels if label not in needed]
    outer = [label for label in dict.fromkeys(a.labels + b.labels) if label in needed]
    sizes = a.sizes | {n: size for n, size in b.sizes.items() if a.sizes.get(n, 1) == 1}
    if not inner:
        result, labels = op.Mul(a.laid_out(outer), b.laid_out(outer)), outer
        return _Factor(typed(result, a.value.dtype, map(sizes.get, labels)), labels)

    def longest(x: _Factor, other: _Factor) -> Label | None:
        own = {
            n: count_of(x.value, [axis]) for axis, n in enumerate(x.labels) if n not in other.labels
        }
        return max(reversed(own), key=own.__getitem__, default=None)

    row, column = longest(a, b), longest(b, a)
    batch = [label for label in outer if label not in (row, column)]

    def matrices(x: _Factor, before: list[Label | None], after: list[Label | None]) -> Any:
        own = batch[min((batch.index(n) for n in x.labels if n in batch), default=len(batch)) :]
        value = x.laid_out([*own, *before, *inner, *after])
        if len(inner) == 1:
            return value
        lengths = [
            [x.length([n]) if n in x.labels else 1 for n in part] for part in (own + before, after)
        ]
        return reshaped(value, [*lengths[0], x.length(inner), *lengths[1]])

    result = op.MatMul(matrices(a, [row], []), matrices(b, [], [column]))
    if spare := [axis for axis, label in ((-2, row), (-1, column)) if label is None]:
        result = op.Squeeze(result, spare)
    labels = [label for label in (*batch, row, column) if label is not None]
    return _Factor(typed(result, a.value.dtype, map(sizes.get, labels)), labels)


def einsum(equation: str, tensors: Sequence[ir.Value], path: Any = None) -> Any:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = zip(tensors, given.split(","), strict=True)
    factors = [_without_repeats(x, _labels(letters, len(shape_of(x)))) for x, letters in terms]
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    dots = len({label for x in factors for label in x.labels if isinstance(label, int)})
    output = _labels(wanted, len(wanted) - 3 + dots)
    result, *rest = factors
    while rest:
        other, *rest = rest
        result = _product(result, other, {*output, *(label for x in rest for label in x.labels)})
    return op.Identity(_summed_to(result, set(output)).laid_out(output))


def scaled_product(
    self: ir.Value, batch1: ir.Value, batch2: ir.Value, beta: Operand = 1, alpha: Operand = 1
) -> Any:
    """`baddbmm`, which with a `beta` of zero does not read `self`."""
    result = op.MatMul(batch1, batch2)
    result = result if alpha == 1 else op.Mul(result, cast(alpha, dtype_of(self)))
    if beta == 0:
        return result
    return op.Add(result, self if beta == 1 else op.Mul(self, cast(beta, dtype_of(self))))
