"""`repeat_interleave` by the number of kept children, which is a gather by NonZero.

Neither exporter has an op for it: one compares every output with a running total, and the other
runs a Loop.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from companionforge_rewrite import Stage, rule
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import position, variable
from companionforge_rewrite.analysis.logic import at_least_zero
from companionforge_rewrite.analysis.views import reduced_along
from companionforge_rewrite.registry import INTEGERS


def _rows_repeated(op: Any, facts: Facts, counts: ir.Value) -> Any:
    """Each row's number, `counts[row]` times, if that counts what a row of a mask keeps."""
    shape = facts.shape(counts) or ()
    if len(shape) != 1:
        return None
    row = variable("row", shape[0])
    total = facts.expand(t.Load(counts, (row,)), lambda e: e.value.dtype in INTEGERS)
    flags = [m[0] for m, count in t.monomials(total) if len(m) == 1 and count == 1]
    masks = [
        flag for flag in flags if isinstance(flag, t.Load) and flag.value.dtype == ir.DataType.BOOL
    ]
    if not masks or t.total(masks) != total:
        return None
    glue = Glue(facts, counts)
    masks.sort(key=lambda flag: [digit for digit in flag.index if isinstance(digit, int)])
    places = op.NonZero(glue.stack(masks, (row,), ir.DataType.BOOL))
    return op.Reshape(op.Gather(places, glue.integers([0])), glue.integers([-1]))


def _rows_left(op: Any, rows: Any, ended: Any) -> Any:
    return op.Sub(
        rows, op.ReduceSum(ended, _allow_other_inputs=True, _outputs=["later"]), _outputs=["out"]
    )


@rule("canonical.repeat.running_total", Stage.CANONICALISE, _rows_left)
def running_total(op: Any, out: ir.Value, rows: ir.Value, ended: ir.Value, later: ir.Value) -> Any:
    """n - sum(arange(total) < cumsum(keep.sum(1))) = NonZero(keep)[0]"""
    facts = Facts.of(out)
    axes = facts.axes(later) or ()
    counted = reduced_along(facts, t.Load(later, axes)) if out.dtype == ir.DataType.INT64 else None
    if counted is None or facts.shape(out) != facts.shape(later):
        return None
    row, test, shape = counted[0], facts.trace(counted[1]), facts.shape(out) or ()
    match t.find(t.Load, test), [axis for axis in axes if isinstance(axis, t.Var)]:
        case [t.Load(ends, (index,)) as end], [place] if index == row and test == at_least_zero(
            end - place - 1
        ):
            node = ends.producer()
        case _:
            return None
    if node is None or node.op_type != "CumSum" or any(a.value for a in node.attributes.values()):
        return None
    is_whole = facts.items(rows) == facts.shape(ends) == (row.extent,)
    if not is_whole or facts.sizes.computed_from.get(place.extent) != t.Load(
        ends, (row.extent - 1,)
    ):
        return None
    repeated = node.inputs[0] and _rows_repeated(op, facts, node.inputs[0])
    return repeated and op.Reshape(
        repeated, Glue(facts).integers([1 if n == 1 else -1 for n in shape])
    )


def _joined_pieces(op: Any, trips: Any, going: Any) -> Any:
    pieces = op.Loop(trips, going, op.SequenceEmpty(), _outputs=["pieces"])
    return op.ConcatFromSequence(pieces, axis=0, _outputs=["out"])


@rule("canonical.repeat.loop", Stage.CANONICALISE, _joined_pieces)
def loop(op: Any, out: ir.Value, trips: ir.Value, going: ir.Value, pieces: ir.Value) -> Any:
    """concat(x[i] repeated keep[i].sum() times, for each i) = x[NonZero(keep)[0]]"""
    facts, joined, node = Facts.of(out), out.producer(), pieces.producer()
    assert joined is not None
    assert node is not None
    body = node.attributes["body"].as_graph()
    insert = body.outputs[1].producer()
    if (
        joined.attributes.get_int("new_axis")
        or insert is None
        or insert.op_type != "SequenceInsert"
    ):
        return None
    always = facts.items(going) == (1,) and facts.items(body.outputs[0]) == (1,)
    piece, step = insert.inputs[1], facts.items(body.inputs[0])
    axes = facts.axes(piece) if piece else None
    if not (always and piece and axes and step) or list(insert.inputs) != [body.inputs[2], piece]:
        return None
    splits = (
        user.inputs[0].producer()
        for user in body
        if user.op_type == "SequenceAt" and user.inputs[0]
    )
    sources = [s.inputs[0] for s in splits if s and s.op_type == "SplitToSequence" and s.inputs[0]]
    sources = [x for x in sources if (facts.shape(x) or ())[:1] == facts.items(trips)]
    element, (length, *inner) = facts.trace(t.Load(piece, axes)), facts.shape(piece) or ()
    for x in sources:
        row = position(step[0], (facts.shape(x) or ())[0])
        if list(facts.shape(x) or ())[1:] == inner and element == facts.trace(
            t.Load(x, (row, *axes[1:]))
        ):
            for counts in (c for c in sources if len(facts.shape(c) or ()) == 1):
                if facts.sizes.computed_from.get(length) == facts.trace(t.Load(counts, (row,))):
                    rows = _rows_repeated(op, facts, counts)
                    return None if rows is None else op.Gather(x, rows, axis=0)
    return None


RULES = [running_total, loop]
