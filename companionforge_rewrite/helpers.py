"""For people who build graphs with `onnx.helper`. Validation is left to `onnx.checker`."""

from collections.abc import Sequence
from typing import Any, Protocol

import onnx

from companionforge_rewrite.registry import DOMAIN, PLUGIN_ATTRIBUTES, PLUGIN_NAMESPACE, VERSION

__all__ = [
    "DOMAIN",
    "PLUGIN_NAMESPACE",
    "VERSION",
    "mesh_topology_extract",
    "model",
    "scalar",
    "sparse_conv3d",
    "sparse_downsample",
    "sparse_subdivide",
    "sparse_upsample",
    "sparse_window_attention",
    "vi",
]


class _NodeMaker(Protocol):
    def __call__(
        self, inputs: Sequence[str], outputs: Sequence[str], **attrs: Any
    ) -> onnx.NodeProto: ...


def _node_maker(op_type: str) -> _NodeMaker:
    def make(inputs: Sequence[str], outputs: Sequence[str], **attrs: Any) -> onnx.NodeProto:
        attributes: dict[str, Any] = PLUGIN_ATTRIBUTES | attrs
        return onnx.helper.make_node(op_type, inputs, outputs, domain=DOMAIN, **attributes)

    make.__doc__ = f"Make a {op_type} node, with the plugin attributes filled in unless given."
    return make


sparse_conv3d = _node_maker("SparseConv3D")
sparse_window_attention = _node_maker("SparseWindowAttention")
sparse_downsample = _node_maker("SparseDownsample")
sparse_upsample = _node_maker("SparseUpsample")
sparse_subdivide = _node_maker("SparseSubdivide")
mesh_topology_extract = _node_maker("MeshTopologyExtract")


def model(graph: onnx.GraphProto, opset: int = 23) -> onnx.ModelProto:
    """Make a model that imports both domains, at the lowest IR version that fits."""
    standard = onnx.helper.make_opsetid("", opset)
    ir_version = onnx.helper.find_min_ir_version_for([standard])
    if graph.initializer:
        ir_version = max(ir_version, 4)  # before that, every initializer had to be an input
    imports = [standard, onnx.helper.make_opsetid(DOMAIN, VERSION)]
    return onnx.helper.make_model(graph, opset_imports=imports, ir_version=ir_version)


def vi(name: str, dtype: int, shape: Sequence[int | str | None] | None) -> onnx.ValueInfoProto:
    """Describe a tensor."""
    return onnx.helper.make_tensor_value_info(name, dtype, shape)


def scalar(name: str, dtype: int = onnx.TensorProto.INT32) -> onnx.ValueInfoProto:
    """Describe a tensor of rank 0."""
    return vi(name, dtype, [])
