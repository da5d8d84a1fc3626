"""Between protos and onnx-ir, with nothing lost and nothing broken let in."""

from __future__ import annotations

import copy
import math

import onnx
import onnx_ir as ir

from companionforge_rewrite import limits
from companionforge_rewrite.errors import ModelError
from companionforge_rewrite.files import domains, stand_ins
from companionforge_rewrite.files.parts import Parts
from companionforge_rewrite.files.tensors import replace_tensors
from companionforge_rewrite.graphs import bodies, put_in_order

_PLACE = ("offset", "length")
_MENDED = "mended"


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """Check and convert a model. The result may share the proto's weights."""
    return from_parts(Parts(proto))


def from_parts(parts: Parts) -> ir.Model:
    proto = parts.proto
    if not proto.HasField("graph"):
        raise ModelError("it is empty or truncated: there is no graph")
    if proto.ir_version >= 3 and not proto.opset_import:  # these follow the graph in a file
        raise ModelError("it is truncated or malformed: it imports no opset")
    if proto.training_info:
        raise ModelError("it has training information, which this release cannot keep")
    for tensor in parts.tensors():
        _check_size(tensor)
    if has_stand_ins := stand_ins.are_needed(parts):
        proto = copy.deepcopy(proto)
        stand_ins.substitute(Parts(proto))
    try:
        model = ir.from_proto(proto)
        # onnx-ir keeps one type for a value that is declared twice, as an input and as an output.
        model.meta["interface"] = [
            ir.serde.deserialize_value_info_proto(info, None)
            for info in (*proto.graph.input, *proto.graph.output)
        ]
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError(f"it is malformed: {cause}") from error
    model.meta["defined twice"] = parts.defined_twice
    if has_stand_ins:
        replace_tensors(model, lambda tensor, _: stand_ins.recognised(tensor))
    domains.drop_alias(model)
    model.meta[_MENDED] = domains.has_inner_alias(parts)
    limits.check_calls(model)
    for graph in bodies(model):
        put_in_order(graph)
    return model


def was_mended(model: ir.Model) -> bool:
    """Whether the load has changed something that onnxruntime may refuse as it was written."""
    return bool(model.meta.get(_MENDED))


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.to_proto(model)
    written = [*proto.graph.input, *proto.graph.output]
    declared = model.meta.get("interface", [])
    if [value.name for value in declared] == [info.name for info in written]:
        for info, value in zip(written, declared, strict=True):
            info.CopyFrom(ir.serde.serialize_value(value))
    for tensor in Parts(proto).dense_tensors():
        if entries := tensor.metadata_props:  # onnx-ir repeats these on every pass
            onnx.helper.set_metadata_props(tensor, {entry.key: entry.value for entry in entries})
    stand_ins.restore(proto)
    return proto


def _bytes_needed(tensor: onnx.TensorProto) -> int:
    return (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8


def _check_size(tensor: onnx.TensorProto) -> None:
    """onnx-ir would read a tensor with no data as zeros."""
    kind, label = tensor.data_type, f"the weight {tensor.name!r}" if tensor.name else "a constant"
    if not kind or kind not in ir.DataType.__members__.values() or min(tensor.dims, default=0) < 0:
        raise ModelError(f"it is malformed: {label} has an unknown type or a negative size")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        if not all(e.value.isdecimal() for e in tensor.external_data if e.key in _PLACE):
            raise ModelError(f"it is malformed: {label} has a bad offset or length")
        return
    dtype, needed = ir.DataType(kind), math.prod(tensor.dims)
    if tensor.HasField("raw_data") and dtype != ir.DataType.STRING:
        found, needed, unit = len(tensor.raw_data), _bytes_needed(tensor), "bytes"
    else:
        found, unit = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(kind))), "values"
        if dtype.name.startswith("COMPLEX"):
            needed *= 2
        elif dtype != ir.DataType.STRING and dtype.bitwidth in (2, 4):
            needed = _bytes_needed(tensor)
    if found != needed:
        fault = "missing" if not found else "too short" if found < needed else "too long"
        raise ModelError(f"the data of {label} is {fault}: it has {found} {unit}, not {needed}")
