"""Running staged rules over the working copy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir
from onnxscript.rewriter import MatchResult, MatchStatus

from companionforge_rewrite.engine.rule import Stage, StagedRule, root_of
from companionforge_rewrite.engine.working_copy import WorkingCopy
from companionforge_rewrite.errors import RuleError
from companionforge_rewrite.graphs import is_sorted

Progress = Callable[[str, int, int], None]

# A rule may match its own output, but not for ever.
MAX_GENERATIONS = 32
AFTER_FUSION = (Stage.COMBINE, Stage.SHARE)


@dataclass(frozen=True)
class Refusal:
    rule: str
    reason: str
    node: ir.Node
    culprit: ir.Node | ir.Value


@dataclass(frozen=True)
class Fusion:
    rule: str
    root: ir.Node
    nodes: Sequence[ir.Node]


@dataclass
class Outcome:
    fusions: list[Fusion] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    wanted: set[ir.Node] = field(default_factory=set)  # the nodes worth changing the model for
    lifted_with: dict[ir.Node, list[ir.Node]] = field(default_factory=dict)  # an idiom's glue

    def log(
        self, rule: StagedRule, _: object, node: ir.Node, match: MatchResult, status: MatchStatus
    ) -> None:
        """Serve as onnxscript's tracer, through which a rewrite's reason arrives."""
        if status == MatchStatus.REPLACEMENT_FAILED and match.reason:
            culprit = next(iter(match.failure_nodes_and_values), node)
            self.refusals.append(Refusal(str(rule), match.reason, node, culprit))


class _Sweep:
    """One stage's rules, each tried only on the op that its pattern ends in."""

    def __init__(
        self, copy: WorkingCopy, rules: Iterable[StagedRule], stage: Stage, outcome: Outcome
    ) -> None:
        self._copy, self._stage, self._outcome = copy, stage, outcome
        self._by_root: dict[ir.OperatorIdentifier | None, list[StagedRule]] = defaultdict(list)
        for rule in rules:
            if rule.stage == stage:
                self._by_root[root_of(rule)].append(rule)

    def run(self, nodes: Iterable[ir.Node], count: int, progress: Progress) -> None:
        for done, node in enumerate(nodes):
            progress(self._stage.value, done, count)
            self.visit(node)

    def visit(self, node: ir.Node, generation: int = 0) -> None:
        for rule in (*self._by_root[node.op_identifier()], *self._by_root[None]):
            if node.graph is None:
                return
            change = rule.try_rewrite(self._copy.model, node.graph, node, tracer=self._outcome)  # type: ignore[arg-type]
            if change is None:
                continue
            if generation == MAX_GENERATIONS:
                raise RuleError(f"rule {rule} keeps matching its own output")
            for initializer in change.new_initializers:
                constant = ir.node("Constant", [], {"value": initializer.const_value})
                initializer.replace_all_uses_with(constant.outputs[0])
            new = self._copy.replace(node, change.match.outputs, change.new_outputs)
            if rule.stage in AFTER_FUSION:
                new += self._copy.accept_offers()
                self._outcome.fusions.append(Fusion(str(rule), node, new))
            if rule.stage not in (Stage.CANONICALISE, Stage.LIFT):
                self._outcome.wanted.update(new)
            if rule.stage == Stage.LIFT:
                self._outcome.lifted_with.update((each, new) for each in new)
            if rule.stage == Stage.FUSE:
                self._outcome.wanted.update(self._outcome.lifted_with.get(node, ()))
                self._outcome.fusions.append(Fusion(str(rule), node, new))
            if rule.stage == Stage.CANONICALISE:
                for each in new + self._copy.accept_offers():
                    self.visit(each, generation + 1)
            return


def run_stages(copy: WorkingCopy, rules: Sequence[StagedRule], progress: Progress) -> Outcome:
    outcome = Outcome()

    def sweep(stage: Stage, nodes: Iterable[ir.Node], count: int) -> None:
        _Sweep(copy, rules, stage, outcome).run(nodes, count, progress)

    # Facts are learned on the way, so that later nodes are described by the canonical ones.
    sweep(Stage.CANONICALISE, copy.learn(), len(copy.anchor))
    copy.settle()
    for stage in (Stage.LIFT, Stage.FUSE, Stage.TIDY):
        if stage == Stage.TIDY:
            if not outcome.fusions:
                break
            outcome.wanted.update(copy.accept_offers())
        copy.facts.forget()
        # Last node first, so that a whole idiom is taken before its parts.
        nodes = list(copy.model.graph.all_nodes())
        sweep(stage, nodes if stage == Stage.FUSE else nodes[::-1], len(nodes))
    return outcome


def run_late_stages(copy: WorkingCopy, rules: Sequence[StagedRule], progress: Progress) -> Outcome:
    outcome = Outcome()

    def sweep(stage: Stage) -> bool:
        nodes, before = list(copy.model.graph.all_nodes()), len(outcome.fusions)
        _Sweep(copy, rules, stage, outcome).run(nodes, len(nodes), progress)
        return len(outcome.fusions) > before

    for done, _ in enumerate(copy.learn()):
        progress(Stage.COMBINE.value, done, len(copy.anchor))
    copy.settle()
    if all(sweep(Stage.COMBINE) for _ in range(MAX_GENERATIONS)):
        raise RuleError(f"rule {outcome.fusions[-1].rule} keeps matching its own output")
    if not is_sorted(copy.model.graph):  # what a layer shares must come from before it
        copy.model.graph.sort()
    sweep(Stage.SHARE)
    return outcome
