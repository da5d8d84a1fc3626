"""What a target makes of a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from companionforge_rewrite.inspection.survey import function_of, node_name, op_name


@dataclass(frozen=True)
class Finding:
    """A node and what is wrong with it. With no `op`, it is about the whole model."""

    node: str
    op: str
    function: str
    reason: str

    @classmethod
    def of(cls, node: ir.Node | None, reason: str) -> Finding:
        if node is None:
            return cls("", "", "", reason)
        return cls(node_name(node), op_name(node), function_of(node), reason)


@dataclass(frozen=True)
class Plugin:
    """Code that the target must be given. `source` says where it comes from."""

    name: str
    namespace: str
    version: str
    source: str
    nodes: int


@dataclass(frozen=True)
class Support:
    """`doubts` are what the model alone cannot settle. They do not fail the check."""

    name: str
    version: str
    unsupported: tuple[Finding, ...]
    doubts: tuple[Finding, ...]
    plugins: tuple[Plugin, ...]


def count_plugins(uses: Iterable[tuple[str, str, str, str]]) -> tuple[Plugin, ...]:
    return tuple(Plugin(*plugin, nodes) for plugin, nodes in sorted(Counter(uses).items()))
