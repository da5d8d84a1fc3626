"""Adding nodes to the working copy, with their facts. Weights stay unread until saved."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir
from onnxscript.rewriter._basics import MatchFailureError

from companionforge_rewrite import ops, registry
from companionforge_rewrite.analysis.algebra import minimum
from companionforge_rewrite.analysis.facts import Facts
from companionforge_rewrite.analysis.operators import inferred
from companionforge_rewrite.analysis.operators.site import INTERNAL_DOMAIN, Tensor
from companionforge_rewrite.analysis.terms import Expr, Index, Load, Term, find
from companionforge_rewrite.files import ComputedTensor

PREDECESSOR = "predecessor"  # in the meta of a successor: the node as the model has it
_AXES_AS_INPUT = 18  # the opset from which every reduction takes them so
_ALLOW_ZERO = 14  # and from which a 0 in a Reshape can be a length


class Builder(abc.ABC):
    """Makes standard nodes, each only once. The engine inserts those that a rule's result needs."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._made: dict[Any, ir.Value] = {}

    def shape(self, value: ir.Value) -> Index:
        shape = self.facts.shape(value)
        if shape is None:
            raise MatchFailureError("the rank of an operand is unknown", value)
        return shape

    def adopt(self, value: ir.Value, shape: Sequence[Expr]) -> ir.Value:
        """Take in a new value whose sizes the caller knows better, as from what it replaces."""
        for node in ops.nodes_of(value):
            self.facts.add_node(node)
        self.facts.declare(value, Tensor(value.dtype, tuple(shape)))
        return value

    def node(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        key = (op_type, inputs, *attributes.items())
        if key not in self._made:
            node = ir.node(op_type, inputs, attributes)
            self.facts.add_node(node)
            self._made[key] = node.outputs[0]
        return self._made[key]

    def idiom(
        self,
        name: str,
        operands: Sequence[ir.Value],
        shape: Index,
        meaning: object,
        reads: Index,
        dtype: ir.DataType | None = None,
    ) -> ir.Value:
        """An internal node that names an idiom. Its dtype defaults to its first operand's.

        The values in the formulas `reads` follow as inputs, which keeps them in the graph.
        """
        indices = (self.facts.current(e.value) for e in find(Load, *reads) if e.is_data())
        node = ir.node(name, [*operands, *dict.fromkeys(indices)], domain=INTERNAL_DOMAIN)
        output = node.outputs[0]
        output.meta["meaning"] = meaning
        self.facts.declare(output, Tensor(dtype or operands[0].dtype, shape))
        return output

    def successor(self, node: ir.Node, form: str = "", **changes: Any) -> ir.Node:
        """A fused node with some inputs or attributes changed. It will take the old one's name.

        What the form has no use for is dropped. Outputs after the first are offered for the old
        node's, so no changed input may depend on those.
        """
        old_form, attributes = registry.form_of(node)
        op = registry.lookup(node.domain, node.op_type)
        given = {o.name: value for o, value in zip(old_form.inputs, node.inputs, strict=True)}
        given |= {**attributes, **changes}
        attributes = {a.name: given.get(a.name) for a in op.form(form or old_form.name).attributes}
        new_form, _ = op.select({"form": form or old_form.name, **attributes})
        inputs: Any = [given[operand.name] for operand in new_form.inputs]
        new = registry.build_node(op, new_form.name, inputs, attributes)
        new.meta[PREDECESSOR] = node.meta.get(PREDECESSOR, node)
        for slot, value in enumerate(new.outputs):
            shape = self.facts.shape(node.outputs[slot]) if slot < len(node.outputs) else None
            if shape is None:
                self.facts.declare(value, inferred.declared(self.facts.sizes, value))
                continue
            last = (value.shape or ())[-1:] if slot == 0 else ()  # the channels may have changed
            channels = [dim for dim in last if isinstance(dim, int)]
            shape = (*shape[: len(shape) - len(channels)], *channels)
            self.facts.declare(value, Tensor(value.dtype, shape))
        for old, value in zip(node.outputs[1:], new.outputs[1:], strict=False):
            self.facts.offer(old, value, is_safe=True)
        return new

    def constant(self, tensor: ir.TensorProtocol) -> ir.Value:
        node = ir.node("Constant", [], {"value": tensor})
        self.facts.add_node(node)
        return node.outputs[0]

    def lazy_constant(
        self, compute: Callable[[], npt.NDArray[Any]], dtype: ir.DataType, shape: Sequence[Any]
    ) -> ir.Value:
        def tensor() -> ir.TensorProtocol:
            return ir.Tensor(np.ascontiguousarray(compute(), dtype.numpy()).reshape(shape), dtype)

        if dtype.is_floating_point():
            return self.constant(ir.LazyTensor(tensor, dtype, ir.Shape(shape)))
        return self.constant(tensor())

    def weight_by_rows(
        self, rows: Callable[[slice], npt.NDArray[Any]], dtype: ir.DataType, shape: Sequence[int]
    ) -> ir.Value:
        """As `lazy_constant`, given a way to work out a stretch of the first axis."""
        return self.constant(ComputedTensor(rows, dtype, shape))

    def scaled_rows(self, tensor: ir.TensorProtocol, factors: npt.NDArray[Any]) -> ir.Value:
        """A weight with each row multiplied by its own factor."""
        dtype, shape = tensor.dtype, tensor.shape.numpy()
        if isinstance(tensor, ComputedTensor):
            return self.weight_by_rows(lambda part: tensor.rows(part) * factors[part], dtype, shape)
        if isinstance(tensor, ir.ExternalTensor):
            return self.weight_by_rows(lambda p: tensor.numpy()[p] * factors[p], dtype, shape)
        return self.lazy_constant(lambda: tensor.numpy() * factors, dtype, shape)

    def integers(self, numbers: Sequence[int]) -> ir.Value:
        key = tuple(numbers)
        if key not in self._made:
            self._made[key] = self.constant(ir.tensor(np.array(numbers, np.int64)))
        return self._made[key]

    @abc.abstractmethod
    def vector(self, items: Sequence[Expr]) -> ir.Value:
        """A 1-D int64 tensor, such as a shape."""

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else self.node("Cast", value, to=int(dtype))

    def reduce(self, op_type: str, value: ir.Value, axis: int) -> ir.Value:
        if op_type == "ReduceSum" or self.facts.opsets[""] >= _AXES_AS_INPUT:
            return self.node(op_type, value, self.integers([axis]), keepdims=0)
        return self.node(op_type, value, axes=(axis,), keepdims=0)

    def concat(self, parts: Sequence[ir.Value], axis: int) -> ir.Value:
        if len(parts) == 1:
            return parts[0]
        tensors = [part.const_value for part in parts if part.const_value is not None]
        if len(tensors) < len(parts):
            return self.node("Concat", *parts, axis=axis)
        shape = list(tensors[0].shape.numpy())
        shape[axis] = sum(tensor.shape.numpy()[axis] for tensor in tensors)
        return self.lazy_constant(
            lambda: np.concatenate([t.numpy() for t in tensors], axis), tensors[0].dtype, shape
        )

    def reshape(self, value: ir.Value, shape: Sequence[Expr]) -> ir.Value:
        shape = tuple(shape)
        while self.shape(value) != shape:
            made = value.producer()
            if made is None or made.graph is not None or made.op_type != "Reshape":
                break
            value = made.inputs[0]  # type: ignore[assignment]
        else:
            return value
        if (
            isinstance(tensor := value.const_value, ComputedTensor)
            and shape[:1] == tensor.shape.numpy()[:1]
        ):
            rows = tensor.rows
            sizes: Any = shape
            return self.weight_by_rows(
                lambda part: rows(part).reshape(-1, *sizes[1:]), tensor.dtype, sizes
            )
        if tensor is not None:
            return self.lazy_constant(tensor.numpy, tensor.dtype, shape)
        varying = [size for size in shape if isinstance(size, Term)]
        # A -1 needs no Shape node, and stays right if the model's axis names are loose.
        target = [-1 if isinstance(size, Term) else size for size in shape]
        if not varying[1:]:
            return self.node("Reshape", value, self.vector(target))
        if self.facts.opsets[""] >= _ALLOW_ZERO:
            return self.node("Reshape", value, self.vector(shape), allowzero=1)
        # Before that a 0 copies the input's axis. So the input gets a 0 there, if it is empty.
        flat = self.node("Reshape", value, self.integers([-1] + [1] * (len(shape) - 1)))
        others = self.vector([1, *(minimum(size, 1) for size in shape[1:])])
        result = self.node("Reshape", self.node("Expand", flat, others), self.vector(shape))
        return self.adopt(result, shape)
