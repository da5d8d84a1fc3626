"""The types of what an If or a Loop gives, from those of its subgraphs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from companionforge_rewrite.analysis.operators.site import Site, Tensor
from companionforge_rewrite.analysis.terms import Expr, Index, product
from companionforge_rewrite.analysis.transform import substitution


def _either(
    site: Site, out: ir.Value, value: ir.Value | None, other: Index | None
) -> Tensor | None:
    """Like `value`, or of the `other` shape."""
    shape = site.facts.shape(value) if value else None
    if value is None or shape is None or other is None or len(shape) != len(other):
        return None
    sizes = (
        a if a == b else site.facts.sizes.counted((out, axis), site.node.graph)
        for axis, (a, b) in enumerate(zip(shape, other, strict=True))
    )
    return Tensor(value.dtype, tuple(sizes))


def _if(site: Site) -> list[Tensor | None]:
    branches = (site.attribute(name).outputs for name in ("then_branch", "else_branch"))
    return [
        _either(site, out, then, site.facts.shape(otherwise))
        for out, then, otherwise in zip(site.node.outputs, *branches, strict=True)
    ]


def _loop(site: Site) -> list[Tensor | None]:
    """The shapes that a body declares for what it carries are proven if every turn keeps them."""
    node, body, facts = site.node, site.attribute("body"), site.facts
    starts, carried = node.inputs[2:], body.inputs[2:]
    results, declarations = body.outputs[1 : 1 + len(carried)], facts.sizes.declarations
    # The runtime makes the turn's number and the condition in the shapes that the body declares.
    proven = [value for value in body.inputs[:2] if product(declarations.get(value, ())) == 1]
    ends = [facts.shape(result) for result in results]
    first, later = (_own_sizes(site, carried, values) for values in (starts, results))
    if first is not None and later is not None:
        proven += carried
        at_first = substitution(first)
        if all(at_first(later[size]) == first[size] for size in first):  # so no turn changes any
            ends = [end and tuple(map(at_first, end)) for end in ends]
    for value in proven:
        declarations.pop(value, None)
    found = [_either(site, *each) for each in zip(node.outputs, starts, ends, strict=False)]
    return found + [None] * (len(node.outputs) - len(found))


def _own_sizes(
    site: Site, carried: Sequence[ir.Value], values: Sequence[ir.Value | None]
) -> dict[Expr, Expr] | None:
    """What a body's own sizes are, if `values` have the shapes that it declares for `carried`."""
    sizes = site.facts.sizes
    own: dict[Expr, Expr] = {}
    for declaring, value in itertools.zip_longest(carried, values):
        if (declared := sizes.declarations.get(declaring)) is None:
            continue
        shape = site.facts.shape(value) if value else None
        if shape is None or len(shape) != len(declared):
            return None
        for wanted, size in zip(declared, shape, strict=True):
            is_own = not isinstance(wanted, int) and sizes.first_declared[wanted][0] in carried
            if size != (own.setdefault(wanted, size) if is_own else sizes.resolve(wanted)):
                return None
    return own


RESULTS = {"If": _if, "Loop": _loop}
