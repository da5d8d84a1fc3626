"""Running spconv's own layers, as the reference for an export.

They run on the CPU, in the one way in which every build gives right rows there. New voxels come in
an arbitrary order, so they are sorted as ours are, and put back for an inverse convolution.
"""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch

from companionforge_rewrite.pytorch.spconv.layers import STAND_INS, activated
from companionforge_rewrite.pytorch.spconv.patching import Forwards


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _native(layer: Any, **changes: Any) -> Any:
    twin = copy.copy(layer)
    vars(twin).update(algo=type(layer.algo).Native, record_voxel_count=False, **changes)
    return twin


def _on_cpu(x: Any, features: torch.Tensor) -> Any:
    out = x.replace_feature(features.cpu().float().contiguous())
    out.indices = x.indices.cpu().int().contiguous()
    return out


def _result(x: Any, out: Any, features: torch.Tensor) -> Any:
    out = out.replace_feature(features.to(x.features))
    out.indices = out.indices.to(x.indices)
    return out


def _sorted(out: Any, key: Any) -> Any:
    places = out.indices.unique(dim=0, return_inverse=True)[1]
    order = places.argsort()
    out = out.replace_feature(out.features[order])
    out.indices, out.indice_dict = out.indices[order], out.indice_dict | {(_sorted, key): places}
    return out


def _convolution(layer: Any, x: Any, add_input: Any = None) -> Any:
    features, key = x.features, layer.indice_key
    if layer.inverse and not layer.conv1x1:
        features = features[x.indice_dict[_sorted, key]]
    # The CPU adds a bias only in training mode, and has no activations.
    twin = _native(layer, act_type=type(layer.act_type).None_)
    weight, bias = (w if w is None else w.cpu().float() for w in (layer.weight, layer.bias))
    with _one_thread():
        out = twin._conv_forward(True, _on_cpu(x, features), weight, bias)
    if not (layer.subm or layer.inverse or layer.conv1x1):
        out = _sorted(out, key)
    out = _result(x, out, activated(layer, out.features))
    return out if add_input is None or layer.conv1x1 else out + add_input


def _pool(layer: Any, x: Any, reduction: str) -> Any:
    """The CPU has only a maximum from zero. The other pools reduce the pairs that it finds."""
    key = object() if layer.indice_key is None else layer.indice_key
    forward = sys.modules["spconv.pytorch.pool"].SparseMaxPool.forward
    with _one_thread():
        out = forward(_native(layer, indice_key=key), given := _on_cpu(x, x.features))
    if reduction == "mean" or layer.algo.name != "Native":
        found = out.indice_dict[key]
        taps = zip(found.indice_pairs.unbind(1), found.indice_pair_num, strict=True)
        sources, targets = torch.cat([pairs[:, :count] for pairs, count in taps], 1).long()
        rows = given.features[sources]
        groups = targets[:, None].expand_as(rows)
        out.features.scatter_reduce_(0, groups, rows, reduction, include_self=False)
    out = _sorted(out, key)
    return _result(x, out, out.features)


REAL: Forwards = {
    **STAND_INS,  # for the global pool, which no CPU runs
    "SparseConvolution": _convolution,
    "SparseMaxPool": lambda layer, x: _pool(layer, x, "amax"),
    "SparseAvgPool": lambda layer, x: _pool(layer, x, "mean"),
}
