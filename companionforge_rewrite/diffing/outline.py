"""What a diff compares: a model as one flat graph, which a snapshot holds without loss.

Inputs, outputs, constants and the two ends of each subgraph and function are nodes like any other,
so that nothing that works on an outline has to descend. Attributes and constants are text (see
`spelling`), and two are equal exactly if their text is.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from companionforge_rewrite.registry import DOMAIN

SCOPE = "scope"  # the slot that ties a node to the PARAMETERS of the graph that it is in
OPERAND = "input "  # followed by its number
FEATURES = f"{OPERAND}0"  # of a fused op
GRAPH = "graph "  # followed by the attribute's name; leads to that graph's RESULTS
OPSET = "opset "  # followed by the domain
STANDARD_DOMAIN = "ai.onnx"


class Kind(enum.StrEnum):
    """The kinds of node, with what `Node.op` holds for each."""

    OP = "op"  # `Conv`, `domain::Name` or `domain::Name:overload`
    CONSTANT = "constant"  # the tensor's text
    INPUT = "input"  # its name; an overridable initializer is its operand
    OUTPUT = "output"  # its name
    PARAMETERS = "parameters"  # the function's op, or "" for a subgraph
    RESULTS = "results"  # likewise


@dataclass(eq=False, repr=False, slots=True)
class Node:
    kind: Kind
    op: str
    attributes: dict[str, str] = field(default_factory=dict)
    # By slot: a node and which of its outputs. An omitted optional input has no entry.
    sources: dict[str, Port] = field(default_factory=dict)
    outputs: tuple[int, ...] = (0,)  # those that are not omitted
    # The rest is no part of a node's identity.
    name: str = ""
    tensor: ir.TensorProtocol | None = None
    is_weight: bool = False
    defaults: Mapping[str, str] = field(default_factory=dict)

    @property
    def label(self) -> tuple[object, ...]:
        """The node's identity, short of its wiring."""
        return (self.kind.value, self.op, self.outputs, *sorted(self.attributes.items()))

    @property
    def scope(self) -> Node | None:
        return self.sources[SCOPE][0] if SCOPE in self.sources else None

    @property
    def is_fused(self) -> bool:
        return self.kind is Kind.OP and self.op.startswith(f"{DOMAIN}::")

    @property
    def is_interface(self) -> bool:
        return self.kind is Kind.INPUT or self.kind is Kind.OUTPUT

    @property
    def is_function_end(self) -> bool:
        return (self.kind is Kind.PARAMETERS or self.kind is Kind.RESULTS) and bool(self.op)

    @property
    def title(self) -> str:
        """What the node is, in a word or two."""
        if self.kind is Kind.OP:
            return self.op.rpartition("::")[2]
        if self.kind is Kind.CONSTANT:
            return self.op.partition(" sha256:")[0]
        return self.kind.value

    def __str__(self) -> str:
        name = self.op if self.is_interface or self.is_function_end else self.name
        return f"{self.title} '{name}'" if name else self.title


Port = tuple[Node, int]
Pairs = dict[Node, Node]


@dataclass
class Outline:
    versions: dict[str, str]  # of the IR and of each opset
    nodes: list[Node]  # each after its sources; inputs and outputs in the model's order


def readers_of(nodes: list[Node]) -> dict[Node, list[tuple[str, Node]]]:
    """For each of `nodes`, the slots among them that read it."""
    readers: dict[Node, list[tuple[str, Node]]] = {node: [] for node in nodes}
    for node in nodes:
        for slot, (source, _) in node.sources.items():
            if source in readers:
                readers[source].append((slot, node))
    return readers


def corresponds(before: Port | None, after: Port | None, pairs: Pairs) -> bool:
    return before is not None and (pairs.get(before[0]), before[1]) == after
