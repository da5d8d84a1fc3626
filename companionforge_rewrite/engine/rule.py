"""Rules that belong to a stage."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import MatchContext, RewriteRule
from onnxscript.rewriter._basics import MatchFailureError as MatchFailureError

Rewrite = Callable[..., Any]


class Stage(enum.Enum):
    """The stages, in order. What the first two make never reaches the model unless it is needed.

    The last two run on the fused model, and COMBINE until it changes nothing.
    """

    CANONICALISE = "canonicalise"
    LIFT = "lift"
    FUSE = "fuse"
    TIDY = "tidy"
    COMBINE = "combine"
    SHARE = "share"


class StagedRule(RewriteRule):
    """A RewriteRule for the working copy, whose values have `Facts`.

    Its rewrite returns None where the graph is nothing like its idiom, and raises
    MatchFailureError where it is a near miss that the report should explain.
    """

    def __init__(self, name: str, stage: Stage, pattern: Rewrite, rewrite: Rewrite) -> None:
        super().__init__(pattern, rewrite, _on_working_copy, name=name, remove_nodes=False)
        self.stage, self.doc = stage, inspect.getdoc(rewrite) or ""
        if not self._target_pattern.has_single_output_node:
            raise ValueError(f"the pattern of {name} must end in one node")


def _on_working_copy(context: MatchContext, **_: object) -> bool:
    if "facts" not in context.root.outputs[0].meta:
        raise MatchFailureError("a staged rule runs only through apply_fusion_rules or optimize")
    return True


def rule(name: str, stage: Stage, pattern: Rewrite) -> Callable[[Rewrite], StagedRule]:
    """Make a rule of the rewrite function that this decorates."""
    return lambda rewrite: StagedRule(name, stage, pattern, rewrite)


def near_miss(reason: str, advice: str, *culprits: ir.Node | ir.Value) -> MatchFailureError:
    """A refusal that also tells the model's author what to change."""
    return MatchFailureError(f"{reason}\n{advice}", *culprits)


def any_node(op_type: str, domain: str = "") -> Rewrite:
    """A pattern for a node of one type, whatever its inputs. It binds the output as `out`."""
    return lambda op: getattr(op, op_type)(
        _domain=domain, _allow_other_inputs=True, _outputs=["out"]
    )


def rule_per_op(
    name: str, stage: Stage, op_types: Iterable[str], rewrite: Rewrite
) -> list[StagedRule]:
    """One rewrite for each op that an idiom may end in, as `name.op`."""
    return [StagedRule(f"{name}.{op.lower()}", stage, any_node(op), rewrite) for op in op_types]


def root_of(rewrite_rule: RewriteRule) -> ir.OperatorIdentifier | None:
    """The op that a rule's pattern ends in, if that is fixed."""
    return rewrite_rule._target_pattern.output_nodes[0].op_identifier()
