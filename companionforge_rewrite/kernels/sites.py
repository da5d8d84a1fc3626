"""Where a strided convolution or pool has an output."""

import math
from typing import NamedTuple

import numpy as np

from companionforge_rewrite.kernels.jit import Array, entry
from companionforge_rewrite.kernels.sorting import sorted_groups
from companionforge_rewrite.kernels.voxels import Triple, check_limits, column_of, floor_divide
from companionforge_rewrite.registry.spec import Attributes


def padding_of(kernel: Triple, dilation: Triple, padding: Triple | None) -> Triple:
    return padding or tuple(k // 2 * d for k, d in zip(kernel, dilation, strict=True))


class Sites(NamedTuple):
    """Sorted sites. Site `s` finds the voxels `rows[order[starts[s] : starts[s + 1]]]`."""

    coords: Array
    rows: Array
    order: Array
    starts: Array


def active_sites(coords: Array, kernel: Triple, out_shape: Array, attributes: Attributes) -> Sites:
    """The sites at which some tap finds a voxel."""
    check_limits("coords", coords, attributes)
    padding = padding_of(kernel, attributes["dilation"], attributes["padding"])
    stride, dilation = attributes["stride"], attributes["dilation"]
    # Along an axis, the taps that can reach one voxel lie `stride / gcd` apart.
    most = math.prod(
        math.ceil(k * math.gcd(s, d) / s) for k, s, d in zip(kernel, stride, dilation, strict=True)
    )
    sites = np.empty((len(coords) * most, coords.shape[1]), np.int64)
    geometry = kernel, stride, dilation, padding, tuple(out_shape.tolist())
    rows = np.empty(len(sites), np.int64)
    sites = sites[: _list_sites(coords, attributes["batch_column"], geometry, sites, rows)]
    order, starts = sorted_groups(sites, attributes["sort_order"])
    return Sites(sites.take(order[starts[:-1]], axis=0), rows, order, starts)


@entry
def _list_sites(
    coords: Array, batch_column: int, geometry: tuple[Triple, ...], sites: Array, rows: Array
) -> int:
    """List the sites that reach each voxel, and return their number."""
    kernel, stride, dilation, padding, out_shape = geometry
    along, counts = np.empty((3, max(kernel) + 1), np.int64), np.empty(3, np.int64)
    x, y, z = column_of(0, batch_column), column_of(1, batch_column), column_of(2, batch_column)
    count, item = np.uint64(0), max(batch_column, 0)
    for row in range(len(coords)):
        for axis in range(3):
            # Should this wrap, it is still far outside `out_shape`.
            position = np.uint64(coords[row, column_of(axis, batch_column)])
            found = 0
            for tap in range(kernel[axis]):
                reach = np.int64(position + np.uint64(padding[axis] - tap * dilation[axis]))
                along[axis, np.uint64(found)] = site = floor_divide(reach, stride[axis])
                found += (0 <= site < out_shape[axis]) & (site * stride[axis] == reach)
            counts[axis] = found
        for i in range(counts[0]):
            for j in range(counts[1]):
                for k in range(counts[2]):
                    sites[count, item] = coords[row, item]  # with no batch column, x overwrites it
                    sites[count, x], sites[count, y] = along[0, i], along[1, j]
                    sites[count, z], rows[count] = along[2, k], row
                    count += np.uint64(1)
    return int(np.int64(count))
