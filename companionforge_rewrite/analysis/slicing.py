"""Turning a view back into Reshape, Slice and Transpose."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from companionforge_rewrite.analysis.algebra import divide_evenly, flatten
from companionforge_rewrite.analysis.builder import Builder
from companionforge_rewrite.analysis.logic import is_fixed, never_negative
from companionforge_rewrite.analysis.terms import Expr, Index, Var, bounds, product, variables


@dataclass(frozen=True)
class Run:
    """An axis of the reshaped source, of which the view takes one stretch."""

    axis: Var | None
    size: Expr
    start: Expr

    @property
    def length(self) -> Expr:
        return 1 if self.axis is None else self.axis.extent

    @property
    def is_whole(self) -> bool:
        return self.start == 0 and self.length == self.size


def runs_of(index: Index, shape: Index) -> list[Run] | None:
    """Split a tensor into axes of which `index` takes one stretch each, if that can be done."""
    offset, strides = flatten(index, shape), {}
    for axis in sorted(variables(offset), key=lambda axis: axis.serial):
        strides[axis], offset = divide_evenly(offset, axis)
    if not all(is_fixed(e) and never_negative(e) for e in (offset, *strides.values())):
        return None
    runs, outer = [], product(shape)
    by_stride = sorted(strides.items(), key=lambda item: bounds(item[1])[::-1], reverse=True)
    for axis, stride in (*by_stride, (None, 1)):  # type: ignore[assignment]
        size, uneven = divide_evenly(outer, stride) if stride != 0 else (0, 1)
        start, offset = divide_evenly(offset, stride) if stride != 0 else (0, 0)
        run, outer = Run(axis, size, start), stride
        if uneven != 0 or never_negative(start + run.length - size - 1):
            return None
        runs += [run] if size != 1 else []
    return runs


def take(builder: Builder, value: ir.Value, runs: list[Run], axes: Index) -> ir.Value:
    """The view, with one axis for each of `axes`. Those that it does not use have length 1."""
    used = [run.axis for run in runs]
    cuts = [(number, run) for number, run in enumerate(runs) if not run.is_whole]
    order = [used.index(axis) for axis in axes if axis in used]
    if cuts or order != sorted(order):
        value = builder.reshape(value, [run.size for run in runs])
    if cuts:
        starts = builder.vector([run.start for _, run in cuts])
        ends = builder.vector([run.start + run.length for _, run in cuts])
        value = builder.node("Slice", value, starts, ends, builder.integers([n for n, _ in cuts]))
    if order != sorted(order):
        value = builder.node("Transpose", value, perm=(*order, *range(len(order), len(runs))))
    return builder.reshape(
        value, [a.extent if isinstance(a, Var) and a in used else 1 for a in axes]
    )
