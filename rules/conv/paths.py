"""Following one output element back to the rows of features that it sums."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import near_miss
from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import divide_evenly, position, unwrap, variable
from companionforge_rewrite.analysis.logic import all_, not_, select, within
from companionforge_rewrite.analysis.operators.sorts import is_permutation
from companionforge_rewrite.analysis.terms import Expr, find, reads_data, variables
from companionforge_rewrite.analysis.transform import substitute
from companionforge_rewrite.analysis.views import as_choice, behind_views, unfold


class UnlikeError(Exception):
    """The element is not a sum of products of gathered rows."""


@dataclass(frozen=True)
class Path:
    """The sum over `summed` of `term * weight`, where `guard` holds."""

    term: Expr
    summed: tuple[t.Var, ...] = ()
    guard: Expr = 1
    weight: Expr | None = None

    def renumbered(self, var: t.Var, formula: Expr, *new: Expr) -> Path:
        """The same with a formula in `new` variables in place of `var`."""
        at = self.summed.index(var)
        summed = (
            *self.summed[:at],
            *(v for v in new if isinstance(v, t.Var)),
            *self.summed[at + 1 :],
        )
        return replace(self.substituted({var: formula}), summed=summed)

    def substituted(self, mapping: Mapping[Any, Expr]) -> Path:
        weight = None if self.weight is None else substitute(self.weight, mapping)
        term, guard = substitute(self.term, mapping), substitute(self.guard, mapping)
        return replace(self, term=term, guard=guard, weight=weight)

    def unmerged(self, *exprs: Expr) -> Path | None:
        """Split a summed axis that `exprs` divide, as a flattened [taps, channels] is."""
        for division in (*find(t.Quotient, *exprs), *find(t.Remainder, *exprs)):
            var, size = division.args
            if var in self.summed and isinstance(var.extent, int) and var.extent % size == 0:
                outer = variable(f"{var.name}/", var.extent // size)
                inner = variable(f"{var.name}%", size)
                return self.renumbered(var, outer * size + inner, outer, inner)
        return None


class Follower:
    """Unfolds the linear steps behind an element of output row `row`."""

    def __init__(self, facts: Facts, row: t.Var, dtype: ir.DataType) -> None:
        self._facts, self._row, self._dtype = facts, row, dtype

    def follow(self, term: Expr, *, own_row: bool = False) -> Iterator[Path]:
        """Yield paths that end at a gathered row, or with no weight at a term free of the row.

        With `own_row` they end at the first operand of a product instead.
        """
        return self._follow(Path(term), own_row)

    def _follow(self, start: Path, own_row: bool) -> Iterator[Path]:
        pending = [start]
        while pending:
            path = pending.pop()
            if path.guard == 0 or path.term == 0:
                continue
            if path.weight is None and self._row not in variables(path.term):
                if path.guard != 1 or path.summed:
                    raise UnlikeError
                yield path
            elif path.weight is not None and (own_row or self._is_at_features(path)):
                yield path
            else:
                pending += reversed(self._step(path))

    def _step(self, path: Path) -> list[Path]:
        match path.term:
            case t.Load() as element:
                return [replace(path, term=self._unfold(path, element))]
            case t.Sum(over, body):
                return [replace(path, term=body, summed=(*path.summed, over))]
            case t.Apply("Cast", dtype, (operand,)) if (
                dtype == self._dtype and path.weight is not None
            ):
                return [replace(path, term=operand)]
            case t.Apply("Add", _, operands) if path.weight is None:
                return [replace(path, term=operand) for operand in operands]
            case t.Apply("Add", _, (0, operand) | (operand, 0)):
                return [replace(path, term=operand)]
            case t.Select(condition) if not reads_data(condition):
                return self._pieces(path, condition)
            case t.Select(condition, then, 0):
                return [replace(path, term=then, guard=all_((path.guard, condition)))]
            case t.Select(condition, 0, otherwise):
                return [replace(path, term=otherwise, guard=all_((path.guard, not_(condition))))]
            case t.Apply("Mul", _, (first, second)):
                return [self._product(path, first, second)]
            case t.Apply("Max" | "Min", _, (operand, int() | float())) if path.summed:
                self._explain_step(path, operand, "a clamp")
        raise UnlikeError

    def _explain_step(self, path: Path, operand: Expr, step: str) -> None:
        """Raise a near miss if only this step stands between some taps and their sum."""
        if path.weight is not None:
            return
        if taps := list(self._follow(replace(path, term=operand), own_row=False)):
            raise near_miss(
                f"each tap's product goes through {step} before the sum",
                "Sum the taps first: a convolution is linear.",
                *(element.value for element in t.find(t.Load, taps[0].term)),
            )

    def _explain_opaque(self, path: Path, element: t.Load, node: ir.Node) -> None:
        source = node.inputs[0] if node.inputs else None
        if source is None or self._facts.shape(source) != self._facts.shape(element.value):
            return
        if path.summed and node.op_type != "Softmax":
            self._explain_step(path, t.Load(source, element.index), node.op_type)
        earlier = source.producer()
        if earlier is not None and earlier.op_type == "Conv" and reads_data(*element.index):
            raise near_miss(
                "one dense Conv feeds another with no mask between, so empty voxels hold features",
                "Sample the volume back to the voxels after each Conv.",
                earlier,
            )

    def _unfold(self, path: Path, element: t.Load) -> Expr:
        found, node = unfold(self._facts, element), element.value.producer()
        if found is None and node is not None:
            self._explain_opaque(path, element, node)
        if found is None or node is None:
            raise UnlikeError
        summed_axes = sum(not variables(digit).isdisjoint(path.summed) for digit in element.index)
        is_gathered = path.weight is not None and summed_axes > 1 and not reads_data(*element.index)
        if is_gathered and element.value.is_graph_output():
            raise near_miss(
                "the gathered rows are an output too, so fusing would only add work",
                "Do not return them.",
                element.value,
            )
        # Gathering a finished layer's rows is an upsample, unless that layer is a dense Conv.
        is_sum = isinstance(found, t.Apply) and found.op == "Add"
        if is_sum and reads_data(*element.index) and node.op_type != "Conv":
            raise UnlikeError
        # So is slicing or tiling them a step of its own.
        if path.weight is None and isinstance(found, t.Sum) and not reads_data(*element.index):
            sizes = dict(zip(element.index, self._facts.shape(element.value) or (), strict=True))
            if sizes.get(self._row) != self._row.extent:
                raise UnlikeError
        return found

    def _split_pick(self, path: Path) -> Path | None:
        """Tell the tap from the row in a pick of products that were made before the gather."""

        def is_arithmetic(element: t.Load) -> bool:
            node = element.value.producer()
            return (
                node is not None
                and node.op_type in ("Add", "Mul")
                and not taps.isdisjoint(element.variables)
            )

        for place in find(t.Position, path.term):
            plain = self._facts.trace(place)
            if self._row in place.variables - variables(plain):
                return path.substituted({place: plain})
        taps = set(path.summed)
        for part in find(t.Remainder, path.term):
            pick, count = part.args
            if isinstance(pick, t.Position) and isinstance(count, int):
                row, tap = divide_evenly(
                    unwrap(self._facts.expand(pick.operand, is_arithmetic)), count
                )
                rows, spare = divide_evenly(pick.size, count)
                if spare == 0 and within(tap, count):
                    return path.substituted({pick: position(row, rows) * count + tap})
        return None

    def _product(self, path: Path, first: Expr, second: Expr) -> Path:
        for factor, other in ((first, second), (second, first)):
            match as_choice(self._facts, factor):
                case t.Select(_, 1, 0) | t.Select(_, 0, 1) as mask:
                    return replace(
                        path,
                        term=select(
                            mask.condition, *(other if arm else 0 for arm in mask.args[1:])
                        ),
                    )
        for weight, other in ((second, first), (first, second)):
            if path.weight is None and path.summed and self._row not in variables(weight):
                return replace(path, term=other, weight=weight)
        if path.weight is None and (split := self._split_pick(path)):
            return split
        raise UnlikeError

    def _pieces(self, path: Path, condition: Expr) -> list[Path]:
        """Cut a summed axis where a Concat along it switches from one input to the next."""
        if (unmerged := path.unmerged(condition)) is not None:
            return [unmerged]
        if isinstance(condition, t.AtLeastZero):
            for var in variables(condition).intersection(path.summed):
                for cut in (var - condition.operand, var + condition.operand + 1):
                    if isinstance(cut, int):
                        low, high = variable(f"{var}<", cut), variable(f"{var}>", var.extent - cut)
                        return [
                            path.renumbered(var, low, low),
                            path.renumbered(var, high + cut, high),
                        ]
        raise UnlikeError

    def _is_at_features(self, path: Path) -> bool:
        """Whether the path has reached a row that data picks, past any zeros that pad the rows."""
        if not isinstance(path.term, t.Load) or row_axis(path, self._row) is None:
            return False
        source = behind_views(self._facts, path.term)
        match unfold(self._facts, source) if isinstance(source, t.Load) else None:
            case t.Select(condition, _, 0) | t.Select(condition, 0, _):
                is_padding = set(find(t.Load, condition)) <= set(find(t.Load, *path.term.index))
                is_dense_grid = bool(find(t.Found, condition))
                return (
                    path.guard != 1 if is_dense_grid else not (is_padding and reads_data(condition))
                )
            case t.Load(_, index) if self._facts.is_private(source.value):  # type: ignore[union-attr]
                # Rows that were sorted only to be read by their place in that order.
                return not any(is_permutation(self._facts.trace(digit)) for digit in index)
        return True


def row_axis(path: Path, row: t.Var) -> int | None:
    """The one axis of the path's element whose index data picks, by a gather or by a mask."""
    assert isinstance(path.term, t.Load)
    index = path.term.index
    if any(isinstance(factor, t.Rank) for digit in index for factor in _outer_parts(digit)):
        return None  # an entry of a packed list, which has yet to be traced to its row
    picked = [axis for axis, digit in enumerate(index) if reads_data(digit)]
    if not picked and row not in variables(*index):
        paired = [load.variables for load in find(t.Load, path.guard) if row in load.variables]
        picked = [axis for axis, digit in enumerate(index) if any(digit in p for p in paired)]
    if len(picked) != 1 or row in variables(*index[: picked[0]], *index[picked[0] + 1 :]):
        return None
    return picked[0]


def _outer_parts(digit: Expr) -> Iterator[Expr]:
    """A digit's parts, without those inside the indices of its elements."""
    yield digit
    if isinstance(digit, t.Term) and not isinstance(digit, t.Load):
        for child in digit.children:
            yield from _outer_parts(child)
