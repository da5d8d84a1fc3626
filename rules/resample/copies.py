"""Reading a tensor as copies of another's rows."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import variable
from companionforge_rewrite.analysis.logic import all_, not_
from companionforge_rewrite.analysis.terms import Expr, variables
from companionforge_rewrite.analysis.views import as_choice, sliced_from, unfold, without_views
from companionforge_rewrite.registry import FLOATS


@dataclass(frozen=True)
class Copy:
    """Row `row` is row `parent` of `source` where `present` holds, and zeros elsewhere."""

    row: t.Var
    present: Expr
    parent: Expr
    source: t.Load
    axis: int
    channel: Expr

    @property
    def parents(self) -> Expr:
        return (Facts.of(self.source.value).shape(self.source.value) or ())[self.axis]

    def features(self, glue: Glue, like: ir.Value) -> ir.Value:
        whole, index = variable("source", self.parents), self.source.index
        element = t.Load(self.source.value, (*index[: self.axis], whole, *index[self.axis + 1 :]))
        return glue.like(like, sliced_from(glue.facts, element), (whole, self.channel))


def copies_behind(facts: Facts, out: ir.Value) -> list[Copy]:
    """Each way to read a [rows, channels] tensor as copies, going back while nothing else reads."""
    shape = facts.shape(out) or ()
    if out.dtype not in FLOATS or len(shape) != 2 or shape[0] == 1 or facts.is_static(out):
        return []
    row, channel = t.Var("row", shape[0]), variable("channel", shape[1])
    term, copies = unfold(facts, t.Load(out, (row, channel))), []
    present: Expr = 1
    while True:
        match term:
            case t.Apply("Mul", _, (first, second)) if mask := as_choice(
                facts, second
            ) or as_choice(facts, first):
                rows = first if as_choice(facts, second) else second
                term = t.Select(
                    mask.condition, *(rows if arm == 1 else arm for arm in mask.args[1:])
                )
            case t.Select(condition, t.Load() as term, 0):
                present = all_((present, condition))
            case t.Select(condition, 0, t.Load() as term):
                present = all_((present, not_(condition)))
            case t.Load(value, index):
                index = tuple(without_views(facts, digit) for digit in index)
                term, present = t.Load(value, index), without_views(facts, present)
                axes = [axis for axis, digit in enumerate(index) if row in variables(digit)]
                is_rows = len(axes) == 1 and variables(index[axes[0]], present) == {row}
                if (
                    is_rows
                    and term.variables == variables(row, channel)
                    and not facts.is_static(value)
                ):
                    copies.append(Copy(row, present, index[axes[0]], term, axes[0], channel))
                if not facts.is_private(value):
                    return copies
                term = unfold(facts, term)
            case _:
                return copies
