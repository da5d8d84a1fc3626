"""What is known of each value of a graph, and the means to read elements as formulas."""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import onnx_ir as ir
from onnxscript.rewriter._basics import MatchFailureError

from companionforge_rewrite.analysis import constants
from companionforge_rewrite.analysis.algebra import variable
from companionforge_rewrite.analysis.evaluate import can_evaluate, evaluate
from companionforge_rewrite.analysis.logic import choose
from companionforge_rewrite.analysis.operators import inferred
from companionforge_rewrite.analysis.operators.site import (
    DESCRIPTIONS,
    Scattered,
    Site,
    Tensor,
    UnknownError,
)
from companionforge_rewrite.analysis.sizes import Sizes
from companionforge_rewrite.analysis.terms import (
    Expr,
    Index,
    Load,
    Select,
    Sum,
    Term,
    bounds,
    find,
    product,
)
from companionforge_rewrite.analysis.transform import contents, load, transform
from companionforge_rewrite.assertions import is_assertion
from companionforge_rewrite.graphs import ancestors, reads
from companionforge_rewrite.limits import MAX_FOLDED
from companionforge_rewrite.registry import DOMAIN

T = TypeVar("T")

MAX_ITEMS = 32
# A node may also be malformed, as in a branch that never runs. It is then opaque.
_NOT_UNDERSTOOD = (UnknownError, IndexError, ValueError, ZeroDivisionError)
# Their inputs alone do not determine their results.
_UNPREDICTABLE = ("Random", "Bernoulli", "Multinomial", "Dropout", "If", "Loop", "Scan", "Sequence")


class Source(enum.IntEnum):
    """The least that a value's contents can be worked out from."""

    CONSTANTS = 0
    SIZES = 1
    INDICES = 2  # integers and booleans of any origin, and floats made from those alone
    FEATURES = 3


class Facts:
    """The analysis of one working copy. Rules reach it by `Facts.of(value)`."""

    def __init__(self, graph: ir.Graph) -> None:
        self.opsets = dict(graph.opset_imports)
        self.functions: dict[ir.OperatorIdentifier, ir.Function] = {}
        self.op_types: set[str] = set()  # of all the nodes so far
        self.sizes = Sizes(graph, on_change=self.forget)
        self._tensors: dict[ir.Value, Tensor] = {}
        self._sources: dict[ir.Value, Source] = {}
        self._masks_behind: dict[ir.Value | None, int] = {}
        self._checks: set[ir.Value] = set()  # what assertions give, and sums of that
        self._order: dict[ir.Value, int] = {}
        self._owners: dict[Expr, list[ir.Value]] = {}
        self.measured_only: set[ir.Node] = set()  # nodes of whose results only shapes are needed
        self._replacements: dict[ir.Value, ir.Value] = {}
        self._as_written: dict[ir.Value, ir.Value] = {}  # for each canonical value
        self._by_contents: dict[Hashable, ir.Value] = {}
        self._twins: dict[ir.Value, ir.Value] = {}  # equal constants read as the first of them
        self._by_rows: dict[Expr, list[ir.Value]] = {}
        self.enclosing: dict[ir.Graph, tuple[ir.Node, ...]] = {}  # the Ifs and Loops round a graph
        self.offers: dict[ir.Value, tuple[ir.Value, bool]] = {}
        self._memory: dict[Hashable, Any] = {}

    @staticmethod
    def of(value: ir.Value) -> Facts:
        return value.meta["facts"]  # type: ignore[no-any-return]

    # Learning

    def add_input(self, value: ir.Value) -> None:
        """Learn of a graph input or an initializer."""
        if (tensor := value.const_value) is not None:
            self.declare(value, Tensor(tensor.dtype, tuple(tensor.shape.numpy())), Source.CONSTANTS)
            if tensor.dtype.is_integer() and 1 < tensor.size <= MAX_FOLDED:
                array = contents(value)
                value.meta["bounds"] = int(array.min()), int(array.max())
                signature = (tensor.dtype, array.shape, array.tobytes())
                self._twins[value] = self._by_contents.setdefault(signature, value)
        else:
            self.declare(value, inferred.declared(self.sizes, value))

    def add_node(self, node: ir.Node) -> None:
        """Learn of a node whose inputs are known."""
        if node.outputs and node.outputs[0] in self._tensors:
            return
        self.op_types.add(node.op_type)
        if node.op_type == "Constant" and (tensor := _constant_of(node)) is not None:
            node.outputs[0].const_value = tensor
            self.add_input(node.outputs[0])
            return
        site, source = Site(node, self), self._source_of(node)
        described, follows_check = self._describe(site), not self._checks.isdisjoint(node.inputs)
        if is_assertion(node) or (follows_check and node.op_type == "Add"):
            self._checks.add(node.outputs[0])
            source = Source.FEATURES
        elif follows_check:  # no rule may see through it, as that would drop the assertion
            described, source = [Tensor(x.dtype, x.shape) for x in described], Source.FEATURES
        for value, found in zip(node.outputs, described, strict=True):
            self.declare(value, found, source)
        if masks := max(map(self.masks_behind, node.inputs), default=0) + (
            node.op_type == "NonZero"
        ):
            indices = (value for value in node.outputs if self._sources[value] == Source.INDICES)
            self._masks_behind.update(dict.fromkeys(indices, masks))
        if source <= Source.SIZES and not all(map(self._has_known_size, node.outputs)):
            self._fold(node)  # such as the NonZero of a constant

    def declare(self, value: ir.Value, tensor: Tensor, source: Source = Source.FEATURES) -> None:
        self._tensors[value], value.meta["facts"] = tensor, self
        self._order.setdefault(value, len(self._order))
        if tensor.dtype is not None:
            value.type = ir.TensorType(tensor.dtype)
            if not tensor.dtype.is_floating_point():
                source = min(source, Source.INDICES)
        self._sources[value] = source
        if tensor.limit is not None:
            value.meta["limit"], value.meta["bounds"] = (
                tensor.limit,
                (0, bounds(tensor.limit)[1] - 1),
            )
        for size in tensor.shape or ():
            self._owners.setdefault(size, []).append(value)
        self.publish(value)

    def table(self, array: npt.NDArray[Any], *index: Expr) -> Expr:
        """An element of an array that a rule has worked out."""
        value = constants.constant_value(ir.tensor(array))
        self.add_input(value)
        return self.settle(load(value, index))

    def publish(self, value: ir.Value) -> None:
        """Write the shape onto the value, where `check_shape` and the registry read it."""
        shape = self.shape(value)
        dims = (size if isinstance(size, int) else repr(size) for size in shape or ())
        value.shape = None if shape is None else ir.Shape(dims)

    def publish_all(self) -> None:
        for value in self._tensors:
            self.publish(value)
            if "limit" in value.meta:
                value.meta["limit"] = self.sizes.resolve(value.meta["limit"])
            if shape := self.shape(value):
                self._by_rows.setdefault(shape[0], []).append(value)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        self._replacements[old] = new

    def end_canonicalising(self) -> None:
        """The replacements so far are only spellings, and the user's model keeps its own."""
        self._as_written = {new: old for old, new in self._replacements.items()}

    def offer(self, old: ir.Value, new: ir.Value, *, is_safe: bool = False) -> None:
        """Say that a rule's new nodes also compute `old`. The engine switches over if it can.

        `is_safe` vouches that `can_feed(new, old)`, which saves a walk of the graph.
        """
        self.offers.setdefault(old, (new, is_safe))

    def forget(self) -> None:
        """Drop what was derived, as the graph or the names of its sizes have changed."""
        self._memory.clear()

    def _describe(self, site: Site) -> list[Tensor]:
        if description := DESCRIPTIONS.get((site.node.domain, site.node.op_type)):
            try:
                found = description(site)
                return [found] if isinstance(found, Tensor) else list(found)
            except _NOT_UNDERSTOOD:
                pass
        return inferred.infer(site, self.opsets)

    def _source_of(self, node: ir.Node) -> Source:
        may_vary = node.domain or node.op_type.startswith(_UNPREDICTABLE)
        if may_vary and (node.domain, node.op_type) not in DESCRIPTIONS:
            return Source.FEATURES
        if node.op_type == "ConstantOfShape":
            return Source.SIZES
        # The other inputs of these give only a dtype or a shape.
        is_moved = node.op_type in ("CastLike", "Expand", "Reshape", "Tile")
        inputs = node.inputs[:1] if is_moved else node.inputs
        source = max((self._sources[v] for v in inputs if v), default=Source.FEATURES)
        return min(source, Source.SIZES) if node.op_type in ("Shape", "Size") else source

    def _has_known_size(self, value: ir.Value) -> bool:
        return isinstance(product(self.shape(value) or ()), int)

    def _fold(self, node: ir.Node) -> bool:
        """Work out a node on constants, and describe its outputs by the result."""
        is_bounded = node.op_type in ("NonZero", "Unique", "Compress") or all(
            self._count(value) <= MAX_FOLDED for value in node.outputs
        )
        if not is_bounded:
            return False
        inputs = [self.constant(value) if value else None for value in node.inputs]
        if any(value and array is None for value, array in zip(node.inputs, inputs, strict=True)):
            return False
        outputs = constants.fold(node, inputs, self.opsets)
        for value, array in zip(node.outputs, outputs or (), strict=False):
            folded = constants.constant_value(ir.tensor(np.asarray(array)))
            self.add_input(folded)
            tensor = Tensor(
                value.dtype or folded.dtype, array.shape, functools.partial(load, folded)
            )
            self.declare(value, tensor, Source.CONSTANTS)
        return outputs is not None

    # Asking

    def shape(self, value: ir.Value) -> Index | None:
        shape = self._tensors[value].shape
        return None if shape is None else tuple(map(self.sizes.resolve, shape))

    def axes(self, value: ir.Value, prefix: str = "i") -> Index | None:
        """A variable for each axis of a value, or 0 where the axis has length 1."""
        shape = self.shape(value)
        return (
            None
            if shape is None
            else tuple(variable(f"{prefix}{a}", n) for a, n in enumerate(shape))
        )

    def consumers(self, value: ir.Value, *, or_shape: bool = False) -> list[ir.Node]:
        """The nodes that still need a value's contents, or with `or_shape` just its shape."""
        users = (
            n for n in value.consumers() if n.graph is not None and n not in self.measured_only
        )
        return [node for node in users if or_shape or node.op_type not in ("Shape", "Size")]

    def can_feed(self, source: ir.Value, value: ir.Value) -> bool:
        """Whether nodes that replace `value` may read `source`: it is in scope, and no cycle."""
        assert value.graph is not None
        around = self.enclosing[value.graph]
        scopes = {None, value.graph, *(node.graph for node in around)}
        return all(
            node.graph in scopes and node not in around and value not in reads(node)
            for node in self._behind(source)
        ) and (source.graph in scopes)

    def _behind(self, value: ir.Value) -> set[ir.Node]:
        """Its ancestors, also as they are written: an If reads a condition that its result lost."""
        nodes, pending = set[ir.Node](), [value]
        while found := ancestors(pending, lambda each: each.producer() not in nodes):
            nodes.update(found)
            pending = [
                self._as_written[v] for n in found for v in n.outputs if v in self._as_written
            ]
        return nodes

    def is_private(self, value: ir.Value) -> bool:
        """Whether one node alone needs it."""
        return len(self.consumers(value)) + value.is_graph_output() <= 1

    def source(self, value: ir.Value) -> Source:
        return self._sources[value]

    def masks_behind(self, value: ir.Value | None) -> int:
        """The most NonZero nodes on any one path of index math that leads to it."""
        return self._masks_behind.get(value, 0)

    def is_static(self, value: ir.Value) -> bool:
        """Whether constants and sizes determine it."""
        return self._sources[value] <= Source.SIZES

    def order(self, value: ir.Value) -> int:
        """A number that is greater than those of the values it was computed from."""
        return self._order.get(value, len(self._order))

    def owner(self, size: Expr) -> ir.Value | None:
        """The earliest value with an axis of this size, or a fused op's if that one is gone."""
        owners = self._owners.get(size, [])
        fused = (v for v in owners if (node := v.producer()) and node.domain == DOMAIN)
        candidates = (
            value for value in (*owners[:1], *fused) if self.current(value).graph is not None
        )
        return next(candidates, owners[0] if owners else None)

    def with_rows(self, rows: Expr) -> list[ir.Value]:
        """The values, earliest first, whose first axis has this size."""
        return [value for value in self._by_rows.get(rows, ()) if value.graph is not None]

    def current(self, value: ir.Value) -> ir.Value:
        """The value that stands for this one, now that rules have replaced some."""
        while value in self._replacements:
            value = self._replacements[value]
        return value

    def remember(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._memory:
            result = compute()
            self._memory[key] = result
            return result
        return self._memory[key]  # type: ignore[no-any-return]

    def remember_outcome(self, key: Hashable, prove: Callable[[], T]) -> T:
        """As `remember`, for a proof that may fail. The failure is then raised each time."""

        def outcome() -> T | MatchFailureError:
            try:
                return prove()
            except MatchFailureError as failure:
                return failure

        if isinstance(found := self.remember(key, outcome), MatchFailureError):
            raise found.with_traceback(None)
        return found

    def _count(self, value: ir.Value) -> float:
        shape = self.shape(value)
        sizes = [size for size in shape or () if isinstance(size, int)]
        return math.prod(sizes) if shape == tuple(sizes) else math.inf

    def items(self, value: ir.Value) -> Index | None:
        """The elements of a short tensor, such as a shape, traced back to their sources."""
        if self._count(value) > MAX_ITEMS:
            return None
        places = itertools.product(*map(range, self.shape(value)))  # type: ignore[arg-type]
        return tuple(self.trace(load(value, place)) for place in places)

    def constant(self, value: ir.Value, most: int = MAX_FOLDED) -> npt.NDArray[Any] | None:
        """The contents of a value of at most `most` elements, if they are the same on every run."""
        if not self.is_static(value) or value.dtype is None or self._count(value) > most:
            return None
        if value.const_value is not None:
            return contents(value)
        axes = self.axes(value) or ()
        if (items := self.items(value)) is not None:
            if any(isinstance(item, Term) for item in items):
                return None
            return np.array(items, value.dtype.numpy()).reshape(self.shape(value))  # type: ignore[arg-type]
        formula = self.settle(load(value, axes))
        return (
            evaluate(formula, axes).astype(value.dtype.numpy()) if can_evaluate(formula) else None
        )

    # Reading

    def definition(self, element: Load) -> Expr | None:
        """An element in terms of its node's inputs, or None if the node is opaque."""
        value = element.value
        if value.const_value is not None:
            formula = self.remember(value, lambda: constants.closed_form(value))
            if formula is not None:
                return formula(element.index)
            twin = self._twins.get(value, value)
            return None if twin is value else load(twin, element.index)
        node, describe = value.producer(), self._tensors[value].element
        try:
            found = None if describe is None else describe(element.index)
        except _NOT_UNDERSTOOD:
            found = None
        if node is not None and self.is_static(value) and (found is None or find(Sum, found)):
            folded = self.remember(("folded", node), lambda: self._fold(node))
            return self.definition(element) if folded else None
        if isinstance(found, Select) and value.dtype == ir.DataType.BOOL:
            found = choose(*found.args)
        return None if found is None else self.sizes.resolve(found)

    def scattered(self, element: Expr) -> Scattered | None:
        """An element of a scatter of any reduction, in terms of its inputs."""
        describe = self._tensors[element.value].scattered if isinstance(element, Load) else None
        try:
            found = describe(element.index) if describe and isinstance(element, Load) else None
        except _NOT_UNDERSTOOD:
            return None
        if found is None:
            return None
        base, hit, update = (
            self.settle(self.sizes.resolve(e)) for e in (found.base, found.hit, found.update)
        )
        return Scattered(found.reduction, base, hit, update, found.row)

    def expand(self, expr: Expr, through: Callable[[Load], bool], key: Hashable = None) -> Expr:
        """Replace by their definitions the static elements, and those that `through` accepts.

        Calls that give the same `key` share their work.
        """

        def step(term: Term) -> Expr | None:
            if isinstance(term, Load) and (self.is_static(term.value) or through(term)):
                return self.definition(term)
            return None

        return transform(expr, {} if key is None else self.remember(("expand", key), dict), step)

    def settle(self, expr: Expr) -> Expr:
        """Work out the parts that constants and sizes determine."""
        return self.expand(expr, lambda _: False, "settle")

    def floats_from_indices(self, expr: Expr) -> Expr:
        """Read through the floats that were made from integers or masks alone."""

        def through(element: Load) -> bool:
            is_float = element.value.dtype is not None and element.value.dtype.is_floating_point()
            return is_float and self._sources[element.value] == Source.INDICES

        return self.expand(expr, through, "floats")

    def trace(self, expr: Expr, stop: ir.Value | None = None) -> Expr:
        """Follow index math back as far as it is understood, or to `stop`."""

        def through(element: Load) -> bool:
            return element.value is not stop and self._sources[element.value] <= Source.INDICES

        return self.expand(expr, through, ("trace", stop))


def _constant_of(node: ir.Node) -> ir.TensorProtocol | None:
    if any(a.is_ref() or a.name == "sparse_value" for a in node.attributes.values()):
        return None
    if (attribute := node.attributes.get("value")) and attribute.type == ir.AttributeType.TENSOR:
        return attribute.value  # type: ignore[no-any-return]  # many times faster than the general way
    return ir.convenience.get_const_tensor(node.outputs[0])
