"""Running spconv's layers on ours, which can be traced. spconv's other modules need no help."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.nn import functional

from companionforge_rewrite.errors import ExportError, InputError
from companionforge_rewrite.pytorch.layers.conv import convolve, convolve_pairs, pointwise
from companionforge_rewrite.pytorch.layers.lookup import check_inside
from companionforge_rewrite.pytorch.layers.resample import pool, reduce_rows
from companionforge_rewrite.pytorch.layers.voxels import Kernel, Pairs, Voxels

# Our entry in a tensor's `indice_dict`, by which layers with no `indice_key` share work too.
_VOXELS = object()


class _UnsupportedError(Exception):
    """Its text completes "the layer ..."."""


def _voxels(x: Any) -> Voxels:
    known: Voxels | None = x.indice_dict.get(_VOXELS)
    if known is None or known.coords is not x.indices or known.shape is None:
        return Voxels(x.indices, x.spatial_shape)
    is_same = all(a is b for a, b in zip(known.shape, x.spatial_shape, strict=True))
    return known if is_same else Voxels(x.indices, x.spatial_shape)


def _result(x: Any, features: torch.Tensor, voxels: Voxels, key: Any, shared: Any) -> Any:
    out = x.replace_feature(features)
    out.indices, out.spatial_shape = voxels.coords, list(voxels.shape or ())
    out.indice_dict = x.indice_dict | {_VOXELS: voxels} | ({} if key is None else {key: shared})
    return out


def _kernel(layer: Any) -> Kernel:
    if layer.ndim != 3:
        raise _UnsupportedError(f"has {layer.ndim} dimensions, and only 3 are supported")
    return Kernel.of(layer.kernel_size, layer.stride, layer.padding, layer.dilation)


def _new_pairs(layer: Any, x: Any) -> Pairs:
    if layer.indice_key in x.indice_dict:
        raise _UnsupportedError(f"makes new voxels under {layer.indice_key!r}, a key that is taken")
    return _voxels(x).strided(_kernel(layer))


def _convolution(layer: Any, x: Any, add_input: Any = None) -> Any:
    kernel, weight, key = _kernel(layer), layer.weight, layer.indice_key
    if layer.transposed:
        raise _UnsupportedError("is a transposed convolution, which is not supported")
    if weight.shape != (layer.out_channels, *kernel.size, layer.in_channels):
        raise _UnsupportedError("has a weight layout from before spconv 2.2")
    if layer.conv1x1:
        return x.replace_feature(pointwise(x.features, weight, layer.bias))
    shared = None if key is None else x.indice_dict.get(key)
    if layer.subm:
        if math.prod(kernel.size) % 2 == 0:
            raise _UnsupportedError("has an even kernel size, which spconv refuses too")
        kernel, voxels = Kernel.centred(kernel.size, kernel.dilation), _voxels(x)
        shared = shared or (kernel, voxels.neighbours(kernel))
        if isinstance(shared, Pairs) or shared[0] != kernel:
            raise _UnsupportedError(f"shares the key {key!r} with a layer of another kind")
        _check_submanifold(x, shared[1], key)
        features = convolve(x.features, weight, layer.bias, shared[1])
    elif layer.inverse:
        if not isinstance(shared, Pairs) or shared.kernel.size != kernel.size:
            raise _UnsupportedError(f"follows no strided layer of its size with the key {key!r}")
        features = convolve_pairs(x.features, weight, layer.bias, shared, inverse=True)
        voxels = shared.fine
    else:
        shared = _new_pairs(layer, x)
        features, voxels = convolve_pairs(x.features, weight, layer.bias, shared), shared.coarse
    if add_input is not None:
        features = features + add_input.features
    return _result(x, _activated(layer, features), voxels, key, shared)


def _check_submanifold(x: Any, neighbours: torch.Tensor, key: Any) -> None:
    """Refuse what spconv would answer otherwise, since no check runs spconv itself."""
    if torch.compiler.is_compiling():
        return
    if len(neighbours) != len(x.indices):
        raise _UnsupportedError(f"shares the key {key!r} with a layer on other voxels")
    try:
        check_inside(x.indices[:, 1:], [range(size) for size in x.spatial_shape])
    except InputError as error:
        raise _UnsupportedError(f"has a voxel outside its spatial_shape: {error}") from None


def _activated(layer: Any, features: torch.Tensor) -> torch.Tensor:
    match layer.act_type.name:
        case "None_":
            return features
        case "ReLU":
            return features.relu()
        case "Sigmoid":
            return features.sigmoid()
        case "LeakyReLU":
            return functional.leaky_relu(features, layer.act_alpha)
    raise _UnsupportedError(f"has the activation {layer.act_type.name}, which is not supported")


def _pool(layer: Any, x: Any, reduction: str) -> Any:
    if layer.subm:
        raise _UnsupportedError("is a submanifold pool, which is not supported")
    pairs = _new_pairs(layer, x)
    features = pool(x.features, pairs, reduction)
    # The only algorithm of spconv's CPU build starts a maximum from zero.
    if reduction == "max" and layer.algo.name == "Native":
        features = features.relu()
    return _result(x, features, pairs.coarse, layer.indice_key, pairs)


def _global_pool(layer: Any, x: Any) -> torch.Tensor:
    if layer.is_mean:
        raise _UnsupportedError(
            "gives only its first channel in spconv 2.3: take the mean yourself"
        )
    return reduce_rows(x.features, x.indices[:, 0].long(), x.batch_size, "max")


def _unknown(*_: Any, **__: Any) -> None:
    raise _UnsupportedError("is not supported")


_FORWARDS: dict[str, Callable[..., Any]] = {
    "SparseConvolution": _convolution,
    "SparseMaxPool": lambda layer, x: _pool(layer, x, "max"),
    "SparseAvgPool": lambda layer, x: _pool(layer, x, "mean"),
    "SparseGlobalMaxOrAvgPool": _global_pool,
}


def _is_plain_pytorch(kind: type) -> bool:
    is_table = kind.__name__ in ("AddTable", "ConcatTable", "JoinTable")
    return is_table or kind.__module__.removeprefix("spconv.pytorch") in (
        "",
        ".identity",
        ".modules",
    )


def _stand_in(layer: torch.nn.Module, path: str) -> None:
    kind = type(layer)
    owners = (
        c for c in kind.__mro__ if c.__module__.startswith("spconv.") and "forward" in vars(c)
    )
    owner = next(owners, None)
    if owner is None or _is_plain_pytorch(owner):
        return
    run: Callable[..., Any] = _FORWARDS.get(owner.__name__, _unknown)

    def forward(self: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return run(self, input, *args, **kwargs)
        except _UnsupportedError as reason:
            raise ExportError(f"the {kind.__name__} at {path!r} {reason}") from None

    # The new class comes just before spconv's, so a subclass's own forward still runs and calls it.
    ours = type(kind.__name__, (owner,), {"forward": forward})
    layer.__class__ = ours if kind is owner else type(kind.__name__, (kind, ours), {})


def stand_in_for_spconv(module: torch.nn.Module) -> None:
    for path, layer in module.named_modules():
        _stand_in(layer, path)


def traceable_tensors() -> contextlib.AbstractContextManager[Any]:
    """spconv's own switch for tracing, which keeps its tensors from asserting on their sizes."""
    core = sys.modules.get("spconv.pytorch.core")
    return (
        mock.patch.object(core, "SPCONV_FX_TRACE_MODE", True) if core else contextlib.nullcontext()
    )
