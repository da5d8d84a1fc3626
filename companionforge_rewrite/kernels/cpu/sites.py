"""Where a strided convolution or pool has an output."""

import math

import numpy as np

from companionforge_rewrite.kernels.backend import Triple
from companionforge_rewrite.kernels.cpu.jit import Array, entry
from companionforge_rewrite.kernels.cpu.voxels import column_of, floor_divide


def reached_sites(
    coords: Array, batch_column: int, geometry: tuple[Triple, ...]
) -> tuple[Array, Array]:
    kernel, stride, dilation = geometry[:3]
    # Along an axis, the taps that can reach one voxel lie `stride / gcd` apart.
    most = math.prod(
        math.ceil(k * math.gcd(s, d) / s) for k, s, d in zip(kernel, stride, dilation, strict=True)
    )
    sites = np.empty((len(coords) * most, coords.shape[1]), np.int64)
    rows = np.empty(len(sites), np.int64)
    return sites[: _list_sites(coords, batch_column, geometry, sites, rows)], rows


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
