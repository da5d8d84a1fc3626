from . import helpers, ops
from .api import FusionPass, apply_fusion_rules, optimize, optimize_file
from .diffing import Diff, assert_same_graph, diff, snapshot
from .engine.rule import (
    MatchFailureError,
    Stage,
    StagedRule,
    any_node,
    near_miss,
    rule,
    rule_per_op,
)
from .errors import (
    CheckError,
    CompanionforgeError,
    ContractError,
    ExportError,
    InputError,
    ModelError,
    OpsetWarning,
    RuleError,
    RuntimeUnavailableError,
    SnapshotError,
)
from .inspection import Inspection, inspect, list_ops, list_rules
from .packs import RulePack, builtin_rules
from .report import Layer, Miss, Race, Report
from .runtime import create_session, register_kernels
from .shapes import check_shape
from .verification import Benchmark, Verification, bench, verify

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
    "OpsetWarning",
    "Race",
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
