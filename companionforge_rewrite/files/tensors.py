"""Finding a model's tensors, and reading them so that their size does not matter."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from companionforge_rewrite.graphs import all_nodes, bodies, subgraphs

BLOCK = 2**18  # elements; a multiple of 8, so that packed blocks start on a byte
SLAB = 2**23  # elements

Rows = Callable[[slice], npt.NDArray[Any]]
# Given a tensor, and whether it is an operand of nodes and not a setting of one.
Replace = Callable[[ir.TensorProtocol, bool], ir.TensorProtocol]


class StoredTensor(ir.ExternalTensor):
    """Mapped only for as long as an array of it is in use, since mapped pages count as memory."""

    def numpy(self) -> npt.NDArray[Any]:
        return _stretch(self, 0, self.size).reshape(self.shape.numpy())

    def __array__(self, dtype: Any = None) -> npt.NDArray[Any]:
        return np.asarray(self.numpy(), dtype)


class ComputedTensor(ir.LazyTensor):
    """A weight that can be worked out, and so saved, a slab of its first axis at a time."""

    def __init__(self, rows: Rows, dtype: ir.DataType, shape: Sequence[int]) -> None:
        def typed(part: slice) -> npt.NDArray[Any]:
            return np.ascontiguousarray(rows(part), dtype.numpy())

        whole = slice(0, shape[0])
        super().__init__(lambda: ir.Tensor(typed(whole), dtype), dtype, ir.Shape(shape))
        self.rows = typed

    def slabs(self) -> Iterator[npt.NDArray[Any]]:
        count = self.shape.numpy()[0]
        # Rows of under 8 bits need not end on a byte.
        step = max(SLAB * count // self.size, 1) if self.dtype.bitwidth >= 8 else count
        return (self.rows(slice(n, min(n + step, count))) for n in range(0, count, step))

    def tofile(self, file: Any) -> None:
        for slab in self.slabs():
            ir.Tensor(slab, self.dtype).tofile(file)


def in_memory(tensor: ir.TensorProtocol) -> ir.Tensor[Any]:
    return ir.Tensor(
        np.array(tensor.numpy()),
        tensor.dtype,
        name=tensor.name,
        doc_string=tensor.doc_string,
        metadata_props=dict(tensor.metadata_props),
    )


def _stretch(tensor: ir.ExternalTensor, start: int, count: int) -> npt.NDArray[Any]:
    mapped: npt.NDArray[Any] = ir.ExternalTensor(
        tensor.location,
        (tensor.offset or 0) + start * tensor.dtype.bitwidth // 8,
        None,
        tensor.dtype,
        shape=ir.Shape([count]),
        name=tensor.name,
        base_dir=tensor.base_dir,
    ).numpy()
    # Small arrays may be kept by the thousand, and each mapping holds a file descriptor.
    return mapped.copy() if count <= BLOCK else mapped


def blocks(tensor: ir.TensorProtocol) -> Iterator[npt.NDArray[Any]]:
    """The elements in order, as flat arrays."""
    size = tensor.size
    starts = range(0, size, BLOCK)
    if isinstance(tensor, ir.ExternalTensor):
        return (_stretch(tensor, start, min(BLOCK, size - start)) for start in starts)
    flat = tensor.numpy().reshape(size)
    return (np.ascontiguousarray(flat[start : start + BLOCK]) for start in starts)


def replace_tensors(model: ir.Model, replace: Replace) -> None:
    """Pass every tensor through `replace`: those of attributes, then the initializers."""
    graphs = bodies(model)
    for function in model.functions.values():
        _replace_in(function.attributes, replace, is_operand=False)
    for node in all_nodes(model):
        if node.attributes:
            graphs += subgraphs(node)
            _replace_in(node.attributes, replace, is_operand=node.op_type == "Constant")
    for graph in graphs:
        for value in graph.initializers.values():
            if (old := value.const_value) is not None and (new := replace(old, True)) is not old:
                value.const_value = new


def _replace_in(
    attributes: MutableMapping[str, ir.Attr], replace: Replace, *, is_operand: bool
) -> None:
    for name, attribute in list(attributes.items()):
        is_single = attribute.type == ir.AttributeType.TENSOR
        if (
            is_single or attribute.type == ir.AttributeType.TENSORS
        ) and attribute.value is not None:
            old = [attribute.value] if is_single else attribute.value
            new = [replace(tensor, is_operand) for tensor in old]
            if any(a is not b for a, b in zip(old, new, strict=True)):
                value = new[0] if is_single else new
                attributes[name] = ir.Attr(
                    name, attribute.type, value, doc_string=attribute.doc_string
                )


def all_tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    found = []

    def note(tensor: ir.TensorProtocol, _: bool) -> ir.TensorProtocol:
        found.append(tensor)
        return tensor

    replace_tensors(model, note)
    return found


def external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    return [tensor for tensor in all_tensors(model) if isinstance(tensor, ir.ExternalTensor)]
