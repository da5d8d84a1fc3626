"""The sizes that are known only at run time, and which of them are equal."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import onnx_ir as ir

from companionforge_rewrite.analysis.algebra import maximum, quotient
from companionforge_rewrite.analysis.logic import is_fixed
from companionforge_rewrite.analysis.terms import Expr, Size, Term, find, monomials
from companionforge_rewrite.analysis.transform import transform


class Sizes:
    """Names sizes, and learns equalities from the operators that require them.

    Proofs take every size but a count of true elements to be at least 1: with no rows there is no
    output element to prove anything about.
    """

    def __init__(self, main: ir.Graph, on_change: Callable[[], None]) -> None:
        self._main, self._on_change = main, on_change
        self._by_key: dict[Hashable, Size] = {}
        self._scope: dict[Size, ir.Graph | None] = {}
        self._equal_to: dict[Term, Expr] = {}
        self._resolved: dict[Term, Expr] = {}
        self.computed_from: dict[Expr, Expr] = {}

    def counted(
        self, key: Hashable, graph: ir.Graph | None, least: int = 1, name: str = ""
    ) -> Size:
        """The size that `key` stands for."""
        if key not in self._by_key:
            size = self._by_key[key] = Size(f"{name}#{len(self._by_key)}", least)
            self._scope[size] = graph
        return self._by_key[key]

    def declared(self, value: ir.Value, axis: int, dim: int | ir.SymbolicDim) -> Expr:
        """An axis as the model declares it. One name means one size, as ONNX defines."""
        if isinstance(dim, int) and dim >= 0:
            return dim
        if isinstance(dim, int) or dim.value in (None, "", "?"):
            return self.counted((value, axis), value.graph)
        # A name that the main graph has not used may mean another size in each subgraph.
        outer = (dim.value, self._main)
        key = outer if outer in self._by_key else (dim.value, value.graph)
        return self.counted(key, value.graph, name=str(dim.value))

    def of(self, length: Expr) -> Expr:
        """The size of an axis whose length the graph computes."""
        if is_fixed(length):
            return maximum(length, 0)
        size = self.counted(length, None)
        self.computed_from[size] = length
        return self.resolve(size)

    def resolve(self, expr: Expr) -> Expr:
        """`expr` with one name for each set of equal sizes."""
        return transform(expr, self._resolved, self._equal_to.get) if self._equal_to else expr

    def equate(self, first: Expr, second: Expr, graph: ir.Graph | None) -> Expr:
        """Learn that a node of `graph` fails unless two sizes are equal, and return that size."""
        first, second = self.resolve(first), self.resolve(second)
        if isinstance(first, int) or isinstance(second, int) or first == second:
            return second if isinstance(second, int) else first
        newest = find(Size, first, second)[-1]
        # What holds in a branch says nothing of the sizes outside it.
        if self._scope[newest] in (graph, None):
            for own, other in ((first, second), (second, first)):
                match monomials(own):
                    case (((size,), count),) if size == newest and size not in find(Size, other):
                        if quotient(other, count) * count == other:
                            self._equal_to[newest] = quotient(other, count)
                            self._resolved.clear()
                            self._on_change()
                            return other
        return first

    def broadcast(self, first: Expr, second: Expr) -> Expr:
        """The size that two axes broadcast to. One that varies may be 1, as a batch often is."""
        if first == 1 or second == 1:
            return second if first == 1 else first
        first, second = self.resolve(first), self.resolve(second)
        if isinstance(first, int) or isinstance(second, int):
            return first if isinstance(first, int) else second
        return maximum(first, second)
