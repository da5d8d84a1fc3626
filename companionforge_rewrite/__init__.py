"""Fuse sparse 3D layers in ONNX graphs, and run them in onnxruntime."""

from onnxscript.rewriter._basics import MatchFailureError

from companionforge_rewrite import helpers, ops
from companionforge_rewrite.api import FusionPass, apply_fusion_rules, optimize, optimize_file
from companionforge_rewrite.diffing import Diff, assert_same_graph, diff, snapshot
from companionforge_rewrite.engine.rule import (
    Stage,
    StagedRule,
    any_node,
    near_miss,
    rule,
    rule_per_op,
)
from companionforge_rewrite.errors import (
    CheckError,
    CompanionforgeError,
    ContractError,
    ExportError,
    InputError,
    ModelError,
    RuleError,
    RuntimeUnavailableError,
    SnapshotError,
)
from companionforge_rewrite.inspection import Inspection, inspect, list_ops, list_rules
from companionforge_rewrite.packs import RulePack, builtin_rules
from companionforge_rewrite.report import Layer, Miss, Report
from companionforge_rewrite.runtime import create_session, register_kernels
from companionforge_rewrite.shapes import check_shape
from companionforge_rewrite.verification import Benchmark, Verification, bench, verify

__all__ = [
    "Benchmark",
    "CheckError",
    "CompanionforgeError",
    "ContractError",
    "Diff",
    "ExportError",
    "FusionPass",
    "InputError",
    "Inspection",
    "Layer",
    "MatchFailureError",
    "Miss",
    "ModelError",
    "Report",
    "RuleError",
    "RulePack",
    "RuntimeUnavailableError",
    "SnapshotError",
    "Stage",
    "StagedRule",
    "Verification",
    "any_node",
    "apply_fusion_rules",
    "assert_same_graph",
    "bench",
    "builtin_rules",
    "check_shape",
    "create_session",
    "diff",
    "helpers",
    "inspect",
    "list_ops",
    "list_rules",
    "near_miss",
    "ops",
    "optimize",
    "optimize_file",
    "register_kernels",
    "rule",
    "rule_per_op",
    "snapshot",
    "verify",
]
