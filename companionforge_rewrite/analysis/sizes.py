"""The sizes that are known only at run time, and which of them are equal."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable

import onnx_ir as ir

from companionforge_rewrite.analysis.algebra import broadcast, maximum, quotient
from companionforge_rewrite.analysis.logic import at_least_zero, is_fixed
from companionforge_rewrite.analysis.terms import (
    Broadcast,
    Expr,
    Index,
    Load,
    Maximum,
    Size,
    Term,
    bounds,
    find,
    monomials,
)
from companionforge_rewrite.analysis.transform import assume, substitute, transform
from companionforge_rewrite.limits import MAX_MASKS_IN_A_ROW


class Sizes:
    """Names sizes, and learns equalities from the operators that require them.

    Any size may be 0 or 1. What the model declares is taken at its word, and kept in `declarations`
    for the engine to see to.
    """

    def __init__(self, main: ir.Graph, on_change: Callable[[], None]) -> None:
        self._main, self._on_change = main, on_change
        self._by_key: dict[Hashable, Size] = {}
        self._scope: dict[Size, ir.Graph | None] = {}
        self._resolved: dict[Term, Expr] = {}
        self.equal_to: dict[Term, Expr] = {}
        self.required: dict[ir.Graph | None, list[tuple[Expr, Expr]]] = defaultdict(list)
        self.presumed: list[tuple[Expr, Expr]] = []  # meant to be equal, though nothing says so
        self.kept_of: dict[Size, Expr] = {}  # counts of true elements, and of how many
        self.computed_from: dict[Expr, Expr] = {}
        self.clamped: set[Expr] = set()  # lengths that give an empty axis if they are negative
        self.declarations: dict[ir.Value, Index] = {}
        self.first_declared: dict[Expr, tuple[ir.Value, int]] = {}

    def counted(self, key: Hashable, graph: ir.Graph | None, name: str = "") -> Size:
        """The size that `key` stands for."""
        if key not in self._by_key:
            size = self._by_key[key] = Size(f"{name}#{len(self._by_key)}")
            self._scope[size] = graph
        return self._by_key[key]

    def declared(self, value: ir.Value, shape: ir.Shape) -> Index:
        """A shape as the model declares it, in which one name means one size."""

        def size_of(axis: int, dim: int | ir.SymbolicDim) -> Expr:
            if isinstance(dim, int) and dim >= 0:
                return dim
            if isinstance(dim, int) or dim.value in (None, "", "?"):
                size = self.counted((value, axis), value.graph)
            else:
                # A name that the main graph has not used may mean another size in each subgraph.
                outer = (dim.value, self._main)
                key = outer if outer in self._by_key else (dim.value, value.graph)
                size = self.counted(key, value.graph, str(dim.value))
            self.first_declared.setdefault(size, (value, axis))
            return size

        self.declarations[value] = tuple(size_of(axis, dim) for axis, dim in enumerate(shape))
        return self.declarations[value]

    def of(self, length: Expr) -> Expr:
        """The size of an axis whose length the graph computes."""
        if is_fixed(length):
            return maximum(length, 0)
        inner = {load.value.graph for load in find(Load, length)} - {self._main, None}
        size = self.counted(length, inner.pop() if len(inner) == 1 else self._main)
        self.computed_from[size] = length
        return self.resolve(size)

    def resolve(self, expr: Expr) -> Expr:
        """`expr` with one name for each set of equal sizes."""
        return transform(expr, self._resolved, self.equal_to.get) if self.equal_to else expr

    def equate(self, first: Expr, second: Expr, graph: ir.Graph | None) -> Expr:
        """Learn that a node of `graph` fails unless two sizes are equal, and return that size."""
        first, second = self.resolve(first), self.resolve(second)
        if isinstance(first, int) or isinstance(second, int) or first == second:
            return second if isinstance(second, int) else first
        self.required[graph].append((first, second))
        plainer = second if isinstance(second, Size) and not isinstance(first, Size) else first
        # What holds in a branch says nothing of the sizes outside it, and a node that a rule is
        # only trying out teaches nothing.
        sizes = find(Size, first, second)
        if graph is None or not sizes or self._scope[sizes[-1]] is not graph:
            return plainer
        parts: list[Term] = [*sizes, *find(Broadcast, first, second)]
        newest = max(parts, key=lambda part: part.serial)
        for own, other in ((first, second), (second, first)):
            match monomials(own):
                case (((part,), count),) if part is newest and part not in find(Term, other):
                    if quotient(other, count) * count == other:
                        self.equal_to[newest] = quotient(other, count)
                        self._resolved.clear()
                        self._on_change()
                        return other
        return plainer

    def broadcast(self, first: Expr, second: Expr) -> Expr:
        """The size that two axes broadcast to. One that varies may be 1, as a batch often is."""
        first, second = self.resolve(first), self.resolve(second)
        for own, other in ((first, second), (second, first)):
            if self.unless_empty(other, own) in (1, own):
                return own
            # TorchScript's `x.index_add` broadcasts `x[:1]` with some selection of its rows.
            if own in self.kept_of and bounds(other)[1] == 1:
                self.presumed += itertools.product(find(Size, other), find(Size, self.kept_of[own]))
        return self.resolve(broadcast((first, second)))

    def simplest(self, length: Expr) -> Expr:
        """The length as it is with some rows, if that is right with none. So `x[1:]` and `x[:-1]`
        are equally long.
        """
        if len(sizes := find(Size, length)) != 1:
            return length
        simpler, no_rows = maximum(self.unless_empty(length, sizes[0]), 0), {sizes[0]: 0}
        return simpler if substitute(simpler, no_rows) == substitute(length, no_rows) else length

    def unless_empty(self, size: Expr, axis: Expr) -> Expr:
        """`size`, given that `axis` is not 0. So `x[:1]` has one row wherever `x` has any."""
        if not isinstance(size, Term) or isinstance(size, Size) or not find(Maximum, size):
            return size
        lengths = [axis]
        for length in itertools.islice(lengths, MAX_MASKS_IN_A_ROW):
            for part in find(Size, length):
                if substitute(length, {part: 0}) == 0:
                    size = assume([at_least_zero(part - 1)], size)
                    lengths += [self.resolve(self.kept_of[part])] if part in self.kept_of else []
        return size
