"""SparseDownsample: each form's way to its groups."""

from typing import Any

from companionforge_rewrite.kernels.backend import Groups, Tensor
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.forms.checks import check_limits, checked
from companionforge_rewrite.kernels.forms.geometry import NO_SHIFT, active_sites


def indexed(call: Call[Any], features: Tensor, parents: Tensor, out_rows: Tensor) -> None:
    count = int(out_rows)
    call.check_size((count, features.shape[1]))
    labels = checked(call, "parents", parents, count)
    _reduce(call, Groups(*call.backend.sort_by_label(labels, count)))


def keyed(call: Call[Any], features: Tensor, keys: Tensor) -> None:
    _pool(call, *call.backend.sorted_groups(keys, None))


def coordinate(call: Call[Any], features: Tensor, coords: Tensor) -> None:
    batch_column, factor = call.attributes["batch_column"], call.attributes["factor"]
    keyed(call, features, call.backend.coarsen(coords, batch_column, factor, NO_SHIFT))


def strided(call: Call[Any], features: Tensor, coords: Tensor, out_shape: Tensor) -> None:
    check_limits(call, "coords", coords)
    sites, rows, (places, starts) = active_sites(call, coords, call.attributes["kernel"], out_shape)
    _pool(call, sites, Groups(rows[places], starts))


def _reduce(call: Call[Any], groups: Groups) -> None:
    output = call.output(0, (len(groups.starts) - 1, call.inputs[0].shape[1]))
    reduction, empty = call.attributes["reduction"], call.attributes.get("empty", 0.0)
    call.backend.reduce(call, groups, output, reduction, empty)


def _pool(call: Call[Any], keys: Tensor, groups: Groups) -> None:
    backend = call.backend
    _reduce(call, groups)
    call.output(1, keys.shape)[:] = keys
    backend.number_members(groups, call.output(2, (len(call.inputs[0]),)))
    backend.arrays.subtract(groups.starts[1:], groups.starts[:-1], out=call.output(3, (len(keys),)))
    call.count(4, len(keys))
