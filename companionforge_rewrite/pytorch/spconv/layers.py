"""Running spconv's layers on ours, which can be traced."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

import onnx_ir as ir
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from companionforge_rewrite.pytorch.layers.checks import refuse_rows, require, to_test
from companionforge_rewrite.pytorch.layers.conv import convolve, convolve_pairs, pointwise
from companionforge_rewrite.pytorch.layers.resample import pool, reduce_rows
from companionforge_rewrite.pytorch.layers.voxels import Kernel, Pairs, Voxels
from companionforge_rewrite.pytorch.spconv.patching import Forwards, UnsupportedError

# Our entry in a tensor's `indice_dict`, by which layers with no `indice_key` share work too.
_VOXELS = object()
_POOL_CHOICE = (
    "spconv's CPU build gives 0 for a negative maximum, and its GPU build keeps it. For the GPU's "
    "result, set the layer's `algo` to ConvAlgo.MaskImplicitGemm. For the CPU's, put a ReLU "
    "before it"
)


def _voxels(x: Any) -> Voxels:
    known: Voxels | None = x.indice_dict.get(_VOXELS)
    if known is not None and known.coords is x.indices and not known.is_edited:
        sizes = zip(known.shape or (), x.spatial_shape, strict=True)
        if all(statically_known_true(a == b) for a, b in sizes):
            return known
    _check_inside(x)
    return Voxels(x.indices, x.spatial_shape)


def _check_inside(x: Any) -> None:
    """spconv does not check this, and then takes a voxel for another."""
    columns = zip(to_test(x.indices).unbind(1), (x.batch_size, *x.spatial_shape), strict=True)
    outside = functools.reduce(torch.logical_or, ((c < 0) | (c >= size) for c, size in columns))
    refuse_rows(
        outside,
        "each voxel lies inside spconv's batch_size and spatial_shape",
        lambda row: (
            f"has a voxel outside its spatial_shape {x.spatial_shape} or batch_size "
            f"{int(x.batch_size)}: row {row} is {x.indices[row].tolist()}"
        ),
    )


def _result(x: Any, features: torch.Tensor, voxels: Voxels, key: Any, shared: Any) -> Any:
    out = x.replace_feature(features)
    out.indices, out.spatial_shape = voxels.coords, list(voxels.shape or ())
    out.indice_dict = x.indice_dict | {_VOXELS: voxels} | ({} if key is None else {key: shared})
    return out


def _kernel(layer: Any) -> Kernel:
    if layer.ndim != 3:
        raise UnsupportedError(f"has {layer.ndim} dimensions, and only 3 are supported")
    return Kernel.of(layer.kernel_size, layer.stride, layer.padding, layer.dilation)


def _new_pairs(layer: Any, x: Any) -> Pairs:
    if layer.indice_key in x.indice_dict:
        raise UnsupportedError(f"makes new voxels under {layer.indice_key!r}, a key that is taken")
    return _voxels(x).strided(_kernel(layer))


def _convolution(layer: Any, x: Any, add_input: Any = None) -> Any:
    kernel, weight, key = _kernel(layer), layer.weight, layer.indice_key
    if layer.transposed:
        raise UnsupportedError("is a transposed convolution, which is not supported")
    if weight.shape != (layer.out_channels, *kernel.size, layer.in_channels):
        raise UnsupportedError("has a weight layout from before spconv 2.2")
    if layer.conv1x1:
        return x.replace_feature(pointwise(x.features, weight, layer.bias))
    shared = None if key is None else x.indice_dict.get(key)
    if layer.subm:
        if math.prod(kernel.size) % 2 == 0:
            raise UnsupportedError("has an even kernel size, which spconv refuses too")
        kernel = Kernel.centred(kernel.size, kernel.dilation)
        if shared is None:
            voxels = _voxels(x)
            shared = kernel, voxels.neighbours(kernel, voxels.shape), voxels
        if isinstance(shared, Pairs) or shared[0] != kernel:
            raise UnsupportedError(f"shares the key {key!r} with a layer of another kind")
        # Under a key that it knows, spconv takes the voxels to be those of the key's first layer.
        _, neighbours, voxels = shared
        _check_rows(x, voxels, key)
        features = convolve(x.features, weight, layer.bias, neighbours)
    elif layer.inverse:
        if not isinstance(shared, Pairs) or shared.kernel.size != kernel.size:
            raise UnsupportedError(f"follows no strided layer of its size with the key {key!r}")
        _check_rows(x, shared.coarse, key)
        features = convolve_pairs(x.features, weight, layer.bias, shared, inverse=True)
        voxels = shared.fine
    else:
        shared = _new_pairs(layer, x)
        features, voxels = convolve_pairs(x.features, weight, layer.bias, shared), shared.coarse
    if add_input is not None:
        if layer.act_type.name != "None_":
            raise UnsupportedError("has both act_type and add_input: add and activate after it")
        features = features + add_input.features
    return _result(x, activated(layer, features), voxels, key, shared)


def _check_rows(x: Any, voxels: Voxels, key: Any) -> None:
    require(
        voxels.count == x.features.shape[0],
        f"the layers that share the key {key!r} have the same voxels",
        lambda: f"shares the key {key!r} with a layer on other voxels",
    )


def activated(layer: Any, features: torch.Tensor) -> torch.Tensor:
    match layer.act_type.name:
        case "None_":
            return features
        case "ReLU":
            return features.relu()
        case "Sigmoid":
            return features.sigmoid()
        case "LeakyReLU":
            return functional.leaky_relu(features, layer.act_alpha)
    raise UnsupportedError(f"has the activation {layer.act_type.name}, which is not supported")


def _pool(layer: Any, x: Any, reduction: str) -> Any:
    if layer.subm:
        raise UnsupportedError("is a submanifold pool, which is not supported")
    pairs = _new_pairs(layer, x)
    features = pool(x.features, pairs, reduction)
    if reduction == "max" and layer.algo.name == "Native":
        features = _from_zero(x.features, features)
    return _result(x, features, pairs.coarse, layer.indice_key, pairs)


def _from_zero(features: torch.Tensor, pooled: torch.Tensor) -> torch.Tensor:
    """The Native algorithm starts a maximum from zero, and a GPU's default does not.

    A GPU build has that algorithm only by choice. The CPU build has no other, whatever the network
    was trained on.
    """
    if not sys.modules["spconv.cppconstants"].CPU_ONLY_BUILD:
        return pooled.relu()
    if not torch.compiler.is_compiling() and (features < 0).any():
        raise UnsupportedError(f"gets negative features. {_POOL_CHOICE}")
    requirement = f"no maximum of a SparseMaxPool is negative. {_POOL_CHOICE}"
    refuse_rows(pooled < 0, requirement, lambda _: requirement)
    return pooled


def _global_pool(layer: Any, x: Any) -> torch.Tensor:
    if layer.is_mean:
        raise UnsupportedError("gives only its first channel in spconv 2.3: take the mean yourself")
    return reduce_rows(x.features, x.indices[:, 0].long(), x.batch_size, "max")


def refuse_unequal_repeats(model: ir.Model) -> None:
    """Our layers read the first row of a repeated voxel. spconv leaves open which it reads."""
    for node in model.graph.all_nodes():
        if node.op_type == "SparseConv3D" and node.attributes.get_string("repeats") == "first":
            node.attributes["repeats"] = ir.AttrString("repeats", "equal")


STAND_INS: Forwards = {
    "SparseConvolution": _convolution,
    "SparseMaxPool": lambda layer, x: _pool(layer, x, "max"),
    "SparseAvgPool": lambda layer, x: _pool(layer, x, "mean"),
    "SparseGlobalMaxOrAvgPool": _global_pool,
}
