"""The types of what an If or a Loop gives, from those of its subgraphs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from companionforge_rewrite.analysis.operators.site import Site, Tensor
from companionforge_rewrite.analysis.terms import Expr, product


def _either(site: Site, out: ir.Value, *values: ir.Value | None) -> Tensor | None:
    first, second = (site.facts.shape(value) if value else None for value in values)
    if first is None or second is None or len(first) != len(second):
        return None
    shape = (
        a if a == b else site.facts.sizes.counted((out, axis), site.node.graph)
        for axis, (a, b) in enumerate(zip(first, second, strict=True))
    )
    return Tensor(values[0].dtype if values[0] else None, tuple(shape))


def _if(site: Site) -> list[Tensor | None]:
    branches = (site.attribute(name).outputs for name in ("then_branch", "else_branch"))
    return [_either(site, *values) for values in zip(site.node.outputs, *branches, strict=True)]


def _loop(site: Site) -> list[Tensor | None]:
    """A shape that a body declares for what it carries is proven if every turn keeps it."""
    node, body = site.node, site.attribute("body")
    starts, carried, results = node.inputs[2:], body.inputs[2:], body.outputs[1:]
    declarations = site.facts.sizes.declarations
    # The runtime makes the turn's number and the condition in the shapes that the body declares.
    proven = [value for value in body.inputs[:2] if product(declarations.get(value, ())) == 1]
    if all(_fit(site, carried, values) for values in (starts, results[: len(carried)])):
        proven += carried
    for value in proven:
        declarations.pop(value, None)
    ends = (_either(site, *values) for values in zip(node.outputs, starts, results, strict=False))
    return list(itertools.islice(itertools.chain(ends, itertools.repeat(None)), len(node.outputs)))


def _fit(site: Site, carried: Sequence[ir.Value], values: Sequence[ir.Value | None]) -> bool:
    """Whether `values` have the declared shapes, in which a size of the body's own may be any."""
    sizes = site.facts.sizes
    own: dict[Expr, Expr] = {}
    for declaring, value in itertools.zip_longest(carried, values):
        if (declared := sizes.declarations.get(declaring)) is None:
            continue
        shape = site.facts.shape(value) if value else None
        if shape is None or len(shape) != len(declared):
            return False
        for wanted, size in zip(declared, shape, strict=True):
            is_own = not isinstance(wanted, int) and sizes.first_declared[wanted][0] in carried
            if size != (own.setdefault(wanted, size) if is_own else sizes.resolve(wanted)):
                return False
    return True


RESULTS = {"If": _if, "Loop": _loop}
