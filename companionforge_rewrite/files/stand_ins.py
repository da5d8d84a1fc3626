"""Carrying through onnx-ir what it cannot hold: sparse tensors and map types.

Each is packed into a stand-in that it can hold, a tensor or an opaque type, and unpacked when the
model is a proto again. So it follows its value through clones, renames and inlining.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir
from onnx import AttributeProto

from companionforge_rewrite import limits
from companionforge_rewrite.errors import ModelError
from companionforge_rewrite.files.parts import Parts

_MARK = "companionforge.stand_in"


class SparseTensor(ir.serde.TensorProtoTensor):
    """It reads as the dense tensor, and serialises as its stand-in."""

    def halves(self) -> list[ir.TensorProtocol]:
        """The values, and their indices unless there are none."""
        sparse = _unpacked(self.raw)
        protos = [sparse.values, sparse.indices] if sparse.HasField("indices") else [sparse.values]
        return [ir.serde.deserialize_tensor(proto) for proto in protos]

    def numpy(self) -> npt.NDArray[Any]:
        if self.size > limits.MAX_DENSIFIED:
            raise ModelError(
                f"the sparse tensor {self.name!r} is past the limit of "
                f"{limits.MAX_DENSIFIED:,} elements, and cannot be read as a dense one"
            )
        values, *indices = (half.numpy() for half in self.halves())
        dense = np.zeros(self.shape.numpy(), values.dtype)
        for places in indices:  # flat, or a row of coordinates for each value
            (dense.reshape(-1) if places.ndim == 1 else dense)[(*np.atleast_2d(places.T),)] = values
        return dense

    def tobytes(self) -> bytes:
        return ir.Tensor(self.numpy(), self.dtype).tobytes()


def recognised(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if tensor.doc_string == _MARK and isinstance(tensor, ir.serde.TensorProtoTensor):
        return SparseTensor(tensor.raw)
    return tensor


def map_of(kind: ir.TypeProtocol) -> tuple[ir.DataType, ir.TypeAndShape] | None:
    """The types of the keys and of the values, if this stands in for a map."""
    if not isinstance(kind, ir.OpaqueType) or kind.domain != _MARK:
        return None
    found = onnx.TypeProto.Map.FromString(bytes.fromhex(kind.name or ""))
    _pack_type(found.value_type)
    values = ir.TypeAndShape(
        ir.serde.deserialize_type_proto_for_type(found.value_type),
        ir.serde.deserialize_type_proto_for_shape(found.value_type),
    )
    return ir.DataType(found.key_type), values


def are_needed(parts: Parts) -> bool:
    has_maps = any(kind.HasField("map_type") for kind in parts.other_types())
    return has_maps or any(True for _ in parts.sparse_tensors())


def substitute(parts: Parts) -> None:
    for kind in parts.other_types():
        _pack_type(kind)
    for graph in parts.graphs:
        graph.initializer.extend(map(_packed, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
    for attribute in parts.attributes:
        if attribute.HasField("sparse_tensor"):
            attribute.t.CopyFrom(_packed(attribute.sparse_tensor))
            attribute.type = AttributeProto.TENSOR
            attribute.ClearField("sparse_tensor")
        elif attribute.sparse_tensors:
            attribute.tensors.extend(map(_packed, attribute.sparse_tensors))
            attribute.type = AttributeProto.TENSORS
            attribute.ClearField("sparse_tensors")


def restore(proto: onnx.ModelProto) -> None:
    """Put back what the stand-ins stand for."""
    parts = Parts(proto)
    for kind in parts.other_types():
        if kind.opaque_type.domain == _MARK:
            kind.map_type.ParseFromString(bytes.fromhex(kind.opaque_type.name))
            kind.map_type.SetInParent()
    for graph in parts.graphs:
        _restore_initializers(graph)
    for attribute in parts.attributes:
        if attribute.t.doc_string == _MARK:
            attribute.sparse_tensor.CopyFrom(_unpacked(attribute.t))
            attribute.type = AttributeProto.SPARSE_TENSOR
            attribute.ClearField("t")
        elif any(tensor.doc_string == _MARK for tensor in attribute.tensors):
            attribute.sparse_tensors.extend(map(_unpacked, attribute.tensors))
            attribute.type = AttributeProto.SPARSE_TENSORS
            attribute.ClearField("tensors")


def _restore_initializers(graph: onnx.GraphProto) -> None:
    places = [n for n, tensor in enumerate(graph.initializer) if tensor.doc_string == _MARK]
    if not places:
        return
    graph.sparse_initializer.extend(_unpacked(graph.initializer[place]) for place in places)
    for place in reversed(places):
        del graph.initializer[place]
    # onnx-ir declares every initializer as dense, which onnx's inference would contradict.
    names = {sparse.values.name for sparse in graph.sparse_initializer}
    for place, info in reversed(list(enumerate(graph.value_info))):
        if info.name in names and info.type.HasField("tensor_type"):
            del graph.value_info[place]


def _pack_type(kind: onnx.TypeProto) -> None:
    if (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        _pack_type(getattr(kind, field).elem_type)
    elif field == "map_type":
        name = kind.map_type.SerializeToString().hex()
        kind.opaque_type.domain, kind.opaque_type.name = _MARK, name


def _packed(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    if sparse.values.data_type == onnx.TensorProto.STRING:  # onnx-ir would drop the raw data
        raise ModelError(
            f"the sparse tensor {sparse.values.name!r} holds strings, which are not kept"
        )
    return onnx.TensorProto(
        name=sparse.values.name or None,
        data_type=sparse.values.data_type,
        dims=sparse.dims,
        doc_string=_MARK,
        raw_data=sparse.SerializeToString(),
    )


def _unpacked(tensor: onnx.TensorProto) -> onnx.SparseTensorProto:
    sparse: onnx.SparseTensorProto = onnx.SparseTensorProto.FromString(tensor.raw_data)
    if tensor.name:
        sparse.values.name = tensor.name
    return sparse
