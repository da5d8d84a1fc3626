"""Operators that move elements without looking at them, or make them from nothing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from companionforge_rewrite.analysis.algebra import (
    flatten,
    maximum,
    minimum,
    quotient,
    remainder,
    unflatten,
)
from companionforge_rewrite.analysis.logic import (
    all_,
    at_least_zero,
    never_negative,
    piecewise,
    select,
)
from companionforge_rewrite.analysis.operators.site import (
    Operand,
    Site,
    Tensor,
    UnknownError,
    describes,
)
from companionforge_rewrite.analysis.terms import Expr, Index, bounds, monomials, product, total
from companionforge_rewrite.analysis.transform import number, substitute


def _reshaped(x: Operand, shape: Sequence[Expr]) -> Tensor:
    old = [axis for axis, size in enumerate(x.shape) if size != 1]
    new = [axis for axis, size in enumerate(shape) if size != 1]
    # Axes that survive keep their index, whatever is known of its range.
    kept = {}
    for end in (0, -1):
        while old and new and x.shape[old[end]] == shape[new[end]]:
            kept[old.pop(end)] = new.pop(end)

    def element(index: Index) -> Expr:
        digits = {axis: index[source] for axis, source in kept.items()}
        if old:
            flat = flatten([index[axis] for axis in new], [shape[axis] for axis in new])
            digits.update(zip(old, unflatten(flat, [x.shape[axis] for axis in old]), strict=True))
        return x[[digits.get(axis, 0) for axis in range(x.rank)]]

    if 0 in x.shape:
        return Tensor(x.dtype, tuple(shape))
    return Tensor(x.dtype, tuple(shape), element)


@describes("Identity")
def _identity(site: Site) -> Tensor:
    return _reshaped(site[0], site[0].shape)


def _vanishes_with(count: Expr, length: Expr) -> bool:
    """Whether `count` is 0 wherever `length` is."""
    if never_negative(length - 1) or count == length:
        return True
    # A sum is 0 only if each of its terms is, and a product if any of its factors is.
    products = [factors for factors, _ in monomials(length)]
    if len(products) > 1:
        zeros = [factors[0] for factors in products if len(factors) == 1]
        is_sum = all(part.low >= 0 and times > 0 for p, times in monomials(length) for part in p)
        return is_sum and substitute(count, dict.fromkeys(zeros, 0)) == 0
    return all(substitute(count, {factor: 0}) == 0 for factors in products for factor in factors)


@describes("Reshape")
def _reshape(site: Site) -> Tensor:
    x, sizes = site[0], site.facts.sizes

    def size(axis: int, wanted: Expr) -> Expr:
        if wanted == 0 and not site.attribute("allowzero"):
            return x.shape[axis]
        if isinstance(wanted, int):
            return wanted if wanted == -1 else site.size(wanted)
        # At run time it may be -1, or a 0 that copies an axis of a tensor which has elements.
        if never_negative(wanted):
            length = site.size(wanted)
            if site.attribute("allowzero") or _vanishes_with(product(x.shape), length):
                return length
        return sizes.counted((site.node, axis), site.node.graph)

    shape = [size(axis, wanted) for axis, wanted in enumerate(site.items(1))]
    if -1 in shape:
        shape[shape.index(-1)] = quotient(product(x.shape), -product(shape))
    else:
        site.same(product(x.shape), product(shape))
    return _reshaped(x, shape)


@describes("Flatten")
def _flatten(site: Site) -> Tensor:
    x, axis = site[0], site.attribute("axis", 1)
    return _reshaped(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@describes("Squeeze")
def _squeeze(site: Site) -> Tensor:
    x, axes = site[0], site.integers("axes", 1)
    if axes == [] and not all(isinstance(size, int) and size != 1 for size in x.shape):
        return Tensor(x.dtype, None)  # onnxruntime squeezes every axis, and the reference none
    if axes is None:
        if not all(isinstance(size, int) for size in x.shape):
            raise UnknownError  # the rank depends on the input
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = set(map(x.axis, axes))
    return _reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@describes("Unsqueeze")
def _unsqueeze(site: Site) -> Tensor:
    x, axes = site[0], site.integers("axes", 1) or []
    shape = list(x.shape)
    for axis in sorted(axis % (x.rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return _reshaped(x, shape)


@describes("Transpose")
def _transpose(site: Site) -> Tensor:
    x = site[0]
    order = list(site.attribute("perm", range(x.rank)[::-1]))
    back = [order.index(axis) for axis in range(x.rank)]
    shape = tuple(x.shape[axis] for axis in order)
    return Tensor(x.dtype, shape, lambda index: x[[index[axis] for axis in back]])


@describes("Expand")
def _expand(site: Site) -> Tensor:
    x = site[0]
    shape = site.broadcast([x.shape, site.sizes(1)])
    return Tensor(x.dtype, shape, lambda index: x.broadcast(index, shape))


@describes("Tile")
def _tile(site: Site) -> Tensor:
    x = site[0]
    shape = tuple(size * count for size, count in zip(x.shape, site.sizes(1), strict=True))
    return Tensor(
        x.dtype,
        shape,
        lambda index: x[
            [
                i if a == b else remainder(i, a)
                for i, a, b in zip(index, x.shape, shape, strict=True)
            ]
        ],
    )


def _strided(x: Operand, runs: dict[int, tuple[Expr, int, Expr]]) -> Tensor:
    """A view of `x` along some axes, each given as start, step and length."""
    full = [runs.get(axis, (0, 1, size)) for axis, size in enumerate(x.shape)]
    return Tensor(
        x.dtype,
        tuple(length for _, _, length in full),
        lambda index: x[[at + i * step for i, (at, step, _) in zip(index, full, strict=True)]],
    )


def _is_disputed(start: Expr, end: Expr, size: Expr) -> bool:
    """Going backwards, onnxruntime takes the greatest integers as no end at all. And it takes a
    start before the first element as that element, where the reference gives nothing.
    """
    low, high = bounds(end)
    has_start = start == -1 or never_negative(start) or never_negative(start + size)
    return not has_start or any(low <= 2**bits - 1 <= high for bits in (31, 63))


@describes("Slice")
def _slice(site: Site) -> Tensor:
    x, starts, ends = site[0], site.items(1), site.items(2)
    axes = site.integers("axes", 3) or range(len(starts))
    steps = site.integers("steps", 4) or [1] * len(starts)

    def clamp(bound: Expr, size: Expr, least: int, most: Expr) -> Expr:
        if not never_negative(bound) and bounds(bound)[1] >= 0:
            raise UnknownError
        return minimum(maximum(bound if never_negative(bound) else bound + size, least), most)

    runs, sizes = {}, site.facts.sizes
    for axis, start, end, step in zip(map(x.axis, axes), starts, ends, steps, strict=True):
        size = x.shape[axis]
        if step < 0 and _is_disputed(start, end, size):
            return site.disputed(x.dtype, x.rank)
        if step > 0:
            first = clamp(start, size, 0, size)
            span = clamp(end, size, 0, size) - first
        else:
            first = clamp(start, size, 0, size - 1)
            span = first - clamp(end, size, -1, size - 1)
        length = sizes.simplest(maximum(quotient(span + abs(step) - 1, abs(step)), 0))
        runs[axis] = (sizes.unless_empty(first, size), step, length)
    return _strided(x, runs)


@describes("Split")
def _split(site: Site) -> list[Tensor]:
    x, parts = site[0], len(site.node.outputs)
    axis = x.axis(site.attribute("axis", 0))
    lengths = site.sizes(1) if site.has(1) else site.attribute("split")
    if lengths is None:
        most = quotient(x.shape[axis] + parts - 1, parts)
        lengths = [*[most] * (parts - 1), x.shape[axis] - most * (parts - 1)]
    starts = itertools.accumulate(lengths, initial=0)
    return [_strided(x, {axis: (at, 1, n)}) for at, n in zip(starts, lengths, strict=False)]


@describes("Concat")
def _concat(site: Site) -> Tensor:
    operands = site.operands()
    axis = operands[0].axis(site.attribute("axis"))
    parts = [x for x in operands if x.shape[axis] != 0] or operands[:1]
    shape = list(parts[0].shape)
    for part in parts[1:]:
        sizes = enumerate(zip(shape, part.shape, strict=True))
        shape = [a if i == axis else site.same(a, b) for i, (a, b) in sizes]
    *starts, shape[axis] = itertools.accumulate((x.shape[axis] for x in parts), initial=0)
    starts = [site.facts.sizes.unless_empty(start, shape[axis]) for start in starts]
    shape[axis] = site.facts.sizes.simplest(shape[axis])

    def element(index: Index) -> Expr:
        def piece(part: int) -> Expr:
            inner = 0 if parts[part].shape[axis] == 1 else index[axis] - starts[part]
            return parts[part][(*index[:axis], inner, *index[axis + 1 :])]

        return piecewise(index[axis], starts, piece)

    return Tensor(parts[0].dtype, tuple(shape), element)


@describes("Pad")
def _pad(site: Site) -> Tensor:
    x, pads = site[0], site.items(1)
    axes = [x.axis(axis) for axis in site.integers("axes", 3) or range(x.rank)]
    if site.attribute("mode", "constant") != "constant":
        raise UnknownError
    before = [pads[axes.index(axis)] if axis in axes else 0 for axis in range(x.rank)]
    after = [pads[axes.index(axis) + len(axes)] if axis in axes else 0 for axis in range(x.rank)]
    fill = site[2][(0,) * site[2].rank] if site.has(2) else 0

    def element(index: Index) -> Expr:
        inner = [digit - pad for digit, pad in zip(index, before, strict=True)]
        checks = [at_least_zero(i) for i, pad in zip(inner, before, strict=True) if pad != 0]
        ends = zip(inner, x.shape, after, strict=True)
        checks += [at_least_zero(size - 1 - i) for i, size, pad in ends if pad != 0]
        return select(all_(checks), x[inner], fill)

    return Tensor(x.dtype, tuple(map(total, zip(x.shape, before, after, strict=True))), element)


def _is_rounded(number: Expr) -> bool:
    """Runtimes work out lengths in floats of different widths, which agree on plain fractions."""
    return isinstance(number, int | float) and not (abs(number) < 2**52 and number * 256 % 1 == 0)


@describes("Resize")
def _resize(site: Site) -> Tensor:
    """Nearest-neighbour enlargement by whole factors."""
    x, scales = site[0], site.items(2) if site.has(2) else ()
    keeps_aspect = site.attribute("keep_aspect_ratio_policy", "stretch") != "stretch"
    if keeps_aspect or any(map(_is_rounded, scales)):
        return site.disputed(x.dtype, x.rank)
    modes = [
        site.attribute(name) for name in ("coordinate_transformation_mode", "nearest_mode", "axes")
    ]
    if site.attribute("mode", "nearest") != "nearest" or modes != ["asymmetric", "floor", None]:
        raise UnknownError
    shape = site.sizes(3) if site.has(3) else ()
    factors = scales or tuple(quotient(new, old) for new, old in zip(shape, x.shape, strict=True))
    whole = [
        power for factor in factors for power in (1, 2, 4, 8, 16) if factor == power
    ]  # exact as floats
    enlarged = tuple(size * factor for size, factor in zip(x.shape, whole, strict=True))
    if shape not in ((), enlarged):
        raise UnknownError
    return Tensor(x.dtype, enlarged, lambda index: x[list(map(quotient, index, whole))])


@describes("Shape")
def _shape(site: Site) -> Tensor:
    sizes = site[0].shape[site.attribute("start", 0) : site.attribute("end")]
    return Tensor(
        ir.DataType.INT64,
        (len(sizes),),
        lambda index: piecewise(index[0], range(len(sizes)), sizes.__getitem__) if sizes else None,
    )


@describes("Size")
def _size(site: Site) -> Tensor:
    size = product(site[0].shape)
    return Tensor(ir.DataType.INT64, (), lambda _: size)


@describes("ConstantOfShape")
def _constant_of_shape(site: Site) -> Tensor:
    fill = site.attribute("value", ir.tensor([0.0], ir.DataType.FLOAT))
    return Tensor(fill.dtype, site.sizes(0), lambda _: number(fill.numpy().flat[0]))


@describes("Range")
def _range(site: Site) -> Tensor:
    (start,), (stop,), (step,) = (site.items(slot) for slot in range(3))
    if any(map(_is_rounded, (start, stop, step))):
        return site.disputed(site[0].dtype, 1)
    if not site[0].dtype.is_integer() or not isinstance(step, int):
        raise UnknownError
    span = stop - start if step > 0 else start - stop
    length = quotient(span + abs(step) - 1, abs(step))
    site.facts.sizes.clamped.add(length)
    return Tensor(site[0].dtype, (site.size(length),), lambda index: start + index[0] * step)
