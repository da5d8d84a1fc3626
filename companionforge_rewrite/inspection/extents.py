"""The sizes that depend on data: where each arises, what it is called, and what bounds it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from companionforge_rewrite import registry
from companionforge_rewrite.analysis.terms import Expr, Size, Term
from companionforge_rewrite.errors import InputError
from companionforge_rewrite.graphs import subgraphs
from companionforge_rewrite.inspection.ranges import UNKNOWN_SIZE, Range, Ranges, greatest, product
from companionforge_rewrite.inspection.survey import (
    Survey,
    dim_name,
    gathered_by_loop,
    is_standard,
    node_name,
    op_name,
)
from companionforge_rewrite.registry.spec import Attributes, Sizes

Basis = Literal["given", "bound", "guess", "unknown"]


@dataclass(frozen=True)
class Extent:
    """A size that the inputs' shapes leave open. `dims` can set it by its `name`."""

    name: str
    tensor: str
    axis: int
    node: str
    op: str
    basis: Basis
    assumed: int
    at_most: int | None


class Extents:
    """Gives every size of a survey its range, in the order of the nodes."""

    def __init__(self, survey: Survey) -> None:
        self._survey, self._facts = survey, survey.facts
        self.ranges = Ranges(survey.facts)
        self.found: list[Extent] = []
        self.names = set(survey.input_dims)
        self._entered: set[Term] = set()
        shapes = (survey.facts.shape(value) or () for value in survey.inputs)
        self._voxels = max((n for s in shapes for n in s if isinstance(n, int)), default=1)
        for value in survey.inputs:
            for size in survey.facts.shape(value) or ():
                self.ranges.of(size)
        self._visit(survey.graph)

    def _visit(self, graph: ir.Graph) -> None:
        for node in graph:
            for body in self._survey.bodies(node):
                self._visit(body)
            if node.domain == registry.DOMAIN:
                self._visit_fused(node)
            for value in node.outputs:
                for axis, length in enumerate(self._facts.shape(value) or ()):
                    for size in self._new_sizes(length):
                        found = self._bound(node, value, axis, size)
                        self.ranges.known[size] = self._record(node, value, axis, size, found)

    def _new_sizes(self, length: Expr) -> list[Size]:
        found, pending = [], [length] if isinstance(length, Term) else []
        while pending:
            if (term := pending.pop()) not in self._entered and term not in self.ranges.known:
                self._entered.add(term)
                found += [term] if isinstance(term, Size) else []
                pending += term.children
        return sorted(found, key=lambda size: size.serial)

    def _bound(self, node: ir.Node, value: ir.Value, axis: int, size: Size) -> Range:
        facts, ranges = self._facts, self.ranges
        if (length := facts.sizes.computed_from.get(size)) is not None:
            return ranges.size(length)
        if is_standard(node, "If"):
            shapes = [facts.shape(body.outputs[value.index() or 0]) for body in subgraphs(node)]
            arms = [ranges.size(s[axis]) if s and axis < len(s) else UNKNOWN_SIZE for s in shapes]
            return greatest(arms)._replace(low=min(arm.low for arm in arms))
        if gathered := gathered_by_loop(node):
            turns, piece = gathered
            each = ranges.size((facts.shape(piece) or ())[axis])
            return product((ranges.element(turns), each))._replace(low=0)
        source = node.inputs[0] if node.inputs else None
        if source is None or node.domain:
            return UNKNOWN_SIZE
        shape, along = facts.shape(source), node.attributes.get("axis")
        match node.op_type:
            case "Loop" if axis == 0:
                most = ranges.element(source)
                return Range.of(0, most.guess, max(most.high, 0))
            case "NonZero":
                return ranges.count(source)._replace(low=0)
            case "Unique" | "Compress":
                most = ranges.size(shape[along.value]) if shape and along else ranges.count(source)
                if node.op_type == "Compress":
                    return most._replace(low=0)
                return Range.of(min(most.low, 1), min(most.guess, self._voxels), most.high)
            case "Slice" | "TopK" | "Split" if shape and axis < len(shape):
                return ranges.size(shape[axis])._replace(low=0)
            case "Reshape":
                return self._reshaped(source, value)
            case "NonMaxSuppression" if node.inputs[1]:
                return ranges.count(node.inputs[1])._replace(low=0)
        return UNKNOWN_SIZE

    def _reshaped(self, source: ir.Value, value: ir.Value) -> Range:
        """An axis that may be -1 or 0 at run time has what the fixed ones leave, at most."""
        fixed = max(math.prod(n for n in self._facts.shape(value) or () if isinstance(n, int)), 1)
        return self.ranges.count(source).divided(Range.exactly(fixed))._replace(low=0)

    def _visit_fused(self, node: ir.Node) -> None:
        form, attributes = registry.form_of(node)
        axes: dict[str, Range] = {}
        for operand, value in zip(form.inputs, node.inputs, strict=True):
            assert value is not None
            if not operand.axes:  # a size, named after the axis that it sets
                axes[operand.name] = greatest((self.ranges.element(value), Range(0, 0, 0)))
            for name, length in zip(operand.axes, self._facts.shape(value) or (), strict=False):
                found = self.ranges.size(length)
                axes[name] = min(axes.get(name, found), found, key=lambda each: each.high)
        counted = {o.counts.axis: o.counts.most for o in form.outputs if o.counts}
        made: dict[str, Range] = {}
        for operand, value in zip(form.outputs, node.outputs, strict=True):
            lengths = zip(operand.axes, self._facts.shape(value) or (), strict=False)
            for axis, (name, size) in enumerate(lengths):
                if not isinstance(size, Size) or size in self.ranges.known:
                    made.setdefault(name, self.ranges.size(size))
                    continue
                if name not in made and name in counted:
                    most = _apply(counted[name], attributes, axes)
                    guess = axes["rows"].guess if "stride" in attributes else most.guess
                    found = Range.of(0, guess, most.high)
                    made[name] = self._record(node, value, axis, size, found)
                elif name not in made:
                    made[name] = axes.get(name) or _derived(form, name, attributes, axes)
                self.ranges.known[size] = made[name]
            if operand.counts:
                self.ranges.counts[value] = made.get(operand.counts.axis, UNKNOWN_SIZE)

    def _name(self, value: ir.Value, axis: int, is_whole: bool) -> str:
        """The model's name for an axis, if it has one of its own, or else `tensor:axis`."""
        declared, shape = self._survey.declared[value], self._facts.shape(value) or ()
        name = dim_name(declared[axis]) if declared and len(declared) == len(shape) else None
        if not (name and is_whole) or name in self.names:
            name = f"{value.name}:{axis}"
        while name in self.names:
            name += "'"
        self.names.add(name)
        return name

    def _record(self, node: ir.Node, value: ir.Value, axis: int, size: Size, found: Range) -> Range:
        """List a size, and return its range, or what the caller has set it to."""
        name = self._name(value, axis, (self._facts.shape(value) or ())[axis] is size)
        most = None if math.isinf(found.high) else int(found.high)
        basis: Basis = "unknown" if most is None else "bound" if found.guess == most else "guess"
        if (given := self._survey.dims.get(name)) is not None:
            if given > found.high:
                raise InputError(f"the size {name!r} is at most {most}, and cannot be {given}")
            basis, found = "given", Range.exactly(given)
        elif most is None:
            found = found._replace(guess=max(found.guess, 1))
        if basis == "given" or found.low < found.high:
            place = (value.name or "", axis, node_name(node), op_name(node))
            self.found.append(Extent(name, *place, basis, found.guess, most))
        return found


def _apply(
    formula: Callable[[Attributes, Sizes], int], attributes: Attributes, axes: dict[str, Range]
) -> Range:
    """The range of a formula of the registry's, none of which falls as a size grows."""
    ends: list[float] = list(UNKNOWN_SIZE)
    for end in range(len(ends)):
        sizes = {name: int(found[end]) for name, found in axes.items() if found[end] < math.inf}
        with contextlib.suppress(KeyError):  # it needs a size that is unknown
            ends[end] = formula(attributes, sizes)
    return Range.of(*ends)


def _derived(
    form: registry.Form, axis: str, attributes: Attributes, axes: dict[str, Range]
) -> Range:
    derive = form.derive or (lambda *_: {})
    return _apply(lambda *known: derive(*known)[axis], attributes, axes)
