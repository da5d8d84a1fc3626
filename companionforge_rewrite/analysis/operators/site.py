"""What the description of an operator is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from companionforge_rewrite.analysis import selections
from companionforge_rewrite.analysis.algebra import minimum, position, variable
from companionforge_rewrite.analysis.terms import Expr, Index, Var
from companionforge_rewrite.analysis.transform import load

if TYPE_CHECKING:
    from companionforge_rewrite.analysis.facts import Facts

INTERNAL_DOMAIN = "com.companionforge.internal"


class UnknownError(Exception):
    """The description does not cover this node."""


@dataclass(frozen=True)
class Scattered:
    """An element of a scatter: `base`, and `update` where `hit` holds, for each `row` if given."""

    reduction: str
    base: Expr
    hit: Expr
    update: Expr
    row: Var | None


@dataclass
class Tensor:
    """What is known of a value. `element` gives one element in terms of the node's inputs."""

    dtype: ir.DataType | None
    shape: Index | None
    element: Callable[[Index], Expr | None] | None = None
    scattered: Callable[[Index], Scattered] | None = None
    limit: Expr | None = None  # a size that its elements, which are not negative, are below


Description = Callable[["Site"], Tensor | Sequence[Tensor]]
DESCRIPTIONS: dict[tuple[str, str], Description] = {}


def describes(*op_types: str, domain: str = "") -> Callable[[Description], Description]:
    def register(description: Description) -> Description:
        DESCRIPTIONS.update({(domain, op_type): description for op_type in op_types})
        return description

    return register


class Operand:
    """An input of known dtype and rank. Subscripting it gives an element."""

    def __init__(self, site: Site, slot: int) -> None:
        self._node, self._slot, self._sizes = site.node, slot, site.facts.sizes
        dtype, shape = self.value.dtype, site.facts.shape(self.value)
        if dtype is None or shape is None:
            raise UnknownError
        self.dtype, self.shape, self.rank = dtype, shape, len(shape)

    @property
    def value(self) -> ir.Value:
        value = self._node.inputs[self._slot]  # read anew, as rules replace inputs
        if value is None:
            raise UnknownError
        return value

    def __getitem__(self, index: Sequence[Expr]) -> Expr:
        return load(self.value, tuple(index))

    def broadcast(self, index: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
        """The element that broadcasting to `shape` brings to `index`."""

        def digit(at: Expr, size: Expr, full: Expr) -> Expr:
            if size == 1 or size == full:
                return 0 if size == 1 else at
            size, full = self._sizes.resolve(size), self._sizes.resolve(full)
            size = self._sizes.unless_empty(size, full)
            return 0 if size == 1 else at if size == full else minimum(at, size - 1)

        lead = len(shape) - self.rank
        return self[list(map(digit, index[lead:], self.shape, shape[lead:]))]

    def position(self, index: Expr, axis: int) -> Expr:
        """The place along an axis that an index, which may be negative, stands for."""
        size = self.shape[axis]
        return position(index, self._sizes.unless_empty(size, size))

    def axis(self, axis: int) -> int:
        return range(self.rank)[axis]


class Site:
    """A node, with the facts about its inputs."""

    def __init__(self, node: ir.Node, facts: Facts) -> None:
        self.node, self.facts = node, facts

    def __getitem__(self, slot: int) -> Operand:
        return Operand(self, slot)

    def operands(self) -> list[Operand]:
        return [self[slot] for slot in range(len(self.node.inputs))]

    def has(self, slot: int) -> bool:
        return slot < len(self.node.inputs) and self.node.inputs[slot] is not None

    def attribute(self, name: str, default: Any = None) -> Any:
        attribute = self.node.attributes.get(name)
        if attribute is not None and attribute.is_ref():
            raise UnknownError
        return default if attribute is None else attribute.value

    def items(self, slot: int) -> Index:
        """The elements of a short input such as a shape."""
        items = self.facts.items(self[slot].value)
        if items is None:
            raise UnknownError
        return items

    def integers(self, name: str, slot: int) -> list[int] | None:
        """A list that some opsets give as an attribute and others as a constant input."""
        found = self.items(slot) if self.has(slot) else self.attribute(name)
        if found is not None and not all(isinstance(item, int) for item in found):
            raise UnknownError
        return None if found is None else list(found)  # type: ignore[arg-type]

    def sizes(self, slot: int) -> Index:
        return tuple(map(self.size, self.items(slot)))

    def size(self, length: Expr) -> Expr:
        """The size of an axis whose length the graph computes."""
        count = selections.count_summed_by(self.facts, length)
        return self.facts.sizes.of(length) if count is None else count

    def disputed(self, dtype: ir.DataType, rank: int) -> Tensor:
        """A result on whose very shape onnxruntime and onnx's reference may differ."""
        sizes = (self.facts.sizes.counted((self.node, a), self.node.graph) for a in range(rank))
        return Tensor(dtype, tuple(sizes))

    def variable(self, name: object, extent: Expr) -> Expr:
        """A variable that no other node's formula uses."""
        return variable(f"{name}@{self.facts.order(self.node.outputs[0])}", extent)

    def same(self, first: Expr, second: Expr) -> Expr:
        """The size of two axes that the operator requires to be equal."""
        return self.facts.sizes.equate(first, second, self.node.graph)

    def broadcast(self, shapes: Sequence[Index]) -> Index:
        rank = max(map(len, shapes))
        result: list[Expr] = [1] * rank
        for shape in shapes:
            for axis, size in enumerate(shape, rank - len(shape)):
                result[axis] = self.facts.sizes.broadcast(result[axis], size)
        return tuple(result)
