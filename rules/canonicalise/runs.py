"""Numbering the runs of equal keys in sorted order, which is what Unique does."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from companionforge_rewrite import Stage, rule
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import maximum
from companionforge_rewrite.analysis.logic import is_zero, not_
from companionforge_rewrite.analysis.operators.sorts import is_permutation, sorted_by
from companionforge_rewrite.registry import INTEGERS


def _or_one(rows: t.Expr) -> t.Expr:
    """The length of a first entry and the changes after it, which is 1 even for no keys."""
    return 1 + maximum(rows - 1, 0)


def _running_total(op: Any, changes: Any, axis: Any) -> Any:
    return op.CumSum(changes, axis, _outputs=["out"])


@rule("canonical.sorted_runs", Stage.CANONICALISE, _running_total)
def sorted_runs(op: Any, out: ir.Value, changes: ir.Value, axis: ir.Value) -> Any:
    """cumsum(sorted[i] != sorted[i - 1]) = Unique(keys).inverse[order], but for a constant"""
    facts, node = Facts.of(out), out.producer()
    shape = facts.shape(out) or ()
    if node is None or out.dtype not in INTEGERS or len(shape) != 1 or facts.is_static(out):
        return None
    earlier = t.Var("earlier", shape[0] - 1)
    first, later = (facts.trace(t.Load(changes, (at,))) for at in (0, earlier + 1))
    entries = list(filter(is_permutation, t.find(t.Load, later)))
    if not entries or not isinstance(first, int) or any(a.value for a in node.attributes.values()):
        return None
    order = entries[-1].value
    this, before = (sorted_by(entries[-1], t.Load(order, (at,))) for at in (earlier + 1, earlier))
    (rows,) = facts.shape(order) or ()
    if not isinstance(this, t.Load) or before is None or shape[0] not in (rows, _or_one(rows)):
        return None
    if this.value.dtype not in INTEGERS or later != not_(
        is_zero(facts.trace(this) - facts.trace(before))
    ):
        return None
    _, _, inverse = op.Unique(op.Cast(this.value, to=ir.DataType.INT64), _outputs=3)
    glue = Glue(facts, order)
    start = glue.tensor(first, (), ir.DataType.INT64)
    runs = op.Add(op.Gather(inverse, order), start)
    if shape[0] != rows:
        runs = op.Pad(runs, glue.vector([0, shape[0] - rows]), start)
    return op.Cast(runs, to=out.dtype)


RULES = [sorted_runs]
