"""A structural diff of any two ONNX models, and snapshots to compare against."""

from companionforge_rewrite.diffing.api import assert_same_graph, diff, snapshot
from companionforge_rewrite.diffing.result import Change, ChangeKind, Diff

__all__ = ["Change", "ChangeKind", "Diff", "assert_same_graph", "diff", "snapshot"]
