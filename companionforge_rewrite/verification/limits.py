"""Whether a fused node refuses input that its original takes.

Made-up inputs keep within the nodes' limits, so they cannot tell. Nor is it enough that the
original runs past a limit, as it may then alias keys. So limits are compared with those that the
built-in rules prove of the original. Where these give no such node, inputs just past the limits
are tried.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from companionforge_rewrite import registry
from companionforge_rewrite.engine.run import run_rules
from companionforge_rewrite.errors import RunError
from companionforge_rewrite.packs import choose
from companionforge_rewrite.verification.feeds import Case
from companionforge_rewrite.verification.models import (
    Model,
    constant_of,
    describe,
    names,
    operands_of,
)
from companionforge_rewrite.verification.outcome import Failure
from companionforge_rewrite.verification.pairs import Pair

# For each attribute that is a limit, the directions in which its numbers widen it.
_WIDENS = {
    "lower": (-1,),
    "upper": (1,),
    "least": (-1,),
    "batch_limits": (-1, 1),
    "max_rows": (1,),
    "max_window": (1,),
    "mask_value": (-1,),
}
_NO_GRID = [-1]
_STRICTER_ON_REPEATS = {"error": 2, "equal": 1}
# Stored strided nodes have these whatever their original, and the documents said so.
_STATED_BOUNDS = (-(2**12), 2**16)


class _Limit(NamedTuple):
    text: str
    reach: tuple[float, ...]  # the larger, the more is taken


class _Proof(NamedTuple):
    """What a node of the original's own fusion reads, and takes."""

    operands: list[str]
    limits: Mapping[str, _Limit]


def _limits(node: ir.Node, *, with_stated: bool = True) -> dict[str, _Limit]:
    """Without the stated ones, it omits what a node that knows nothing of padding refuses."""
    form, attributes = registry.form_of(node)
    ignored = () if with_stated or form.name not in ("strided", "inverse") else _STATED_BOUNDS
    limits, attributes = {}, dict(attributes)
    if with_stated or attributes.get("repeats") != "error":
        attributes["least"] = attributes.get("least") or attributes.get("lower")
        if strictness := _STRICTER_ON_REPEATS.get(attributes.get("repeats", "")):
            limits["repeats"] = _Limit(attributes["repeats"], (-strictness,))
    for name, signs in _WIDENS.items():
        if (value := attributes.get(name)) is not None:
            bounds = zip(np.ravel(value).tolist(), itertools.cycle(signs))
            reach = tuple(math.inf if bound in ignored else sign * bound for bound, sign in bounds)
            if min(reach) < math.inf:
                limits[name] = _Limit(str(np.array(value).tolist()), reach)
    if (grid := _grid(node)) is not None:
        limits["grid"] = _Limit(str(grid), (math.prod(grid),))
    if attributes.get("outside") == "wrap":
        limits["outside"] = _Limit("wrap", ())
    return limits


def _grid(node: ir.Node) -> list[int] | None:
    """That of a keyed form, if it is fixed."""
    grid = constant_of(dict(zip(operands_of(node), node.inputs, strict=True)).get("grid"))
    return None if grid is None or grid.tolist() == _NO_GRID else list(grid.tolist())


def _keys(node: ir.Node) -> list[object]:
    """Fusing names a node and its result after what they replace."""
    form, attributes = registry.form_of(node)
    kind = node.op_type, form.name, attributes.get("batch_column")
    return [(kind, name) for name in (node.name, node.outputs[0].name) if name]


def _narrowing(limits: Mapping[str, _Limit], proof: _Proof) -> str | None:
    for name, (text, reach) in limits.items():
        if (proven := proof.limits.get(name)) is None:
            return f"it has {name}={text}, and the original has no such limit"
        if any(ours < theirs for ours, theirs in zip(reach, proven.reach, strict=True)):
            return f"it has {name}={text}, but the original takes {name}={proven.text}"
    return None


class Limits:
    def __init__(self, pair: Pair[Any]) -> None:
        self._pair = pair
        self._proofs: dict[object, list[_Proof]] = {}
        fusion = pair.original.ir.clone()
        # Combining changes nodes' forms, and the fused model may have been made without it.
        for skip in (["combine.*", "share.*"], []) if pair.fused.fused_nodes else ():
            run_rules(fusion, choose(None, skip=skip), lazy=True)
            for node in fusion.graph.all_nodes():
                for key in _keys(node) if node.domain == registry.DOMAIN else ():
                    proof = _Proof(_indices(node), _limits(node))
                    self._proofs.setdefault(key, []).append(proof)
        self._fusion = pair.fused.using("cpu").edited(fusion)

    def _proofs_of(self, node: ir.Node) -> list[_Proof]:
        proofs = [proof for key in _keys(node) for proof in self._proofs.get(key, ())]
        return [proof for proof in proofs if proof.operands == _indices(node)] or proofs

    def _first_narrower(self, *, with_stated: bool) -> Failure | None:
        for node in self._pair.fused.fused_nodes:
            limits = _limits(node, with_stated=with_stated)
            reasons = [_narrowing(limits, proof) for proof in self._proofs_of(node)]
            if reasons and all(reasons):
                reason = f"{describe(node)} refuses input that the original takes: {reasons[0]}"
                return Failure(reason, node.name)
        return None

    @functools.cached_property
    def narrowed(self) -> Failure | None:
        """The first node that takes less than is proven of the original."""
        return self._first_narrower(with_stated=False)

    def notes(self) -> list[str]:
        found = self._first_narrower(with_stated=True)
        return [f"{found.reason}, which fusing again would mend"] if found else []

    def rightful(self) -> Pair[Any]:
        """The pair whose valid inputs the fused model must take."""
        pair = self._pair
        return pair if self.narrowed is None else pair.of(pair.original, self._fusion)

    def wrongly_refused(self, probes: Iterable[Case]) -> list[Case]:
        """The probes that the original covers, and on which the fused model fails."""
        pair, fused = self._pair, self._pair.fused.using("cpu")
        errors = [(case, error) for case in probes if (error := _error_of(fused, case))]
        unproven = [node for node in fused.fused_nodes if not self._proofs_of(node)]
        lifted = _lifted(fused, unproven)
        is_as_proven = not unproven and not self.notes()

        def is_covered(case: Case, error: RunError) -> bool:
            if error.is_refusal and not is_as_proven:
                return any(map(_limits, unproven)) and _agrees(pair, lifted, case)
            judges = [self._fusion] * error.is_refusal + [pair.original]
            return not any(_error_of(model, case) for model in judges)

        return [case for case, error in errors if is_covered(case, error)]


def _indices(node: ir.Node) -> list[str]:
    operands = zip(registry.form_of(node)[0].inputs, node.inputs, strict=True)
    return names(value for operand, value in operands if operand.dtypes != registry.FLOATS)


def _error_of(model: Model[Any], case: Case) -> RunError | None:
    try:
        model.run(case.feed)
    except RunError as error:
        return error
    return None


def _agrees(pair: Pair[Any], model: Model[Any], case: Case) -> bool:
    try:
        outputs = pair.compare(model.run(case.feed), pair.original.run(case.feed))
    except RunError:
        return False
    is_evidence = any(output.compared and not output.all_zero for output in outputs)
    return is_evidence and not any(output.difference for output in outputs)


def _lifted(model: Model[Any], nodes: Collection[ir.Node]) -> Model[Any]:
    clone = model.ir.clone()
    for old, node in list(zip(model.graph.all_nodes(), clone.graph.all_nodes(), strict=True)):
        if old not in nodes:
            continue
        for name in _WIDENS:
            node.attributes.pop(name, None)
        if grid := _grid(old):
            # A longer first axis leaves each cell its number.
            longer = ir.node("Constant", [], {"value_ints": [grid[0] << 10, *grid[1:]]})
            longer.name = longer.outputs[0].name = f"{node.outputs[0].name}/longer grid"
            node.prepend(longer)
            node.replace_input_with(operands_of(old).index("grid"), longer.outputs[0])
    return model.edited(clone)
