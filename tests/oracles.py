"""The ops as their doc strings define them, in plain numpy and Python integers, in float64."""

import itertools
import math

import numpy as np


def wrap(value, bits=64):
    """`value` as a signed integer of `bits` bits would hold it."""
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def convolve(features, weight, bias, neighbours):
    """`neighbours[m][t]` is a row of `features`, or None."""
    features, weight, bias = (np.asarray(a).astype(np.float64) for a in (features, weight, bias))
    taps = weight.reshape(len(weight), math.prod(weight.shape[1:4]), weight.shape[4])
    output = np.tile(bias, (len(neighbours), 1))
    for m, sources in enumerate(neighbours):
        for tap, source in enumerate(sources):
            if source is not None:
                output[m] += taps[:, tap] @ features[source]
    return output


def epilogue(sums, activation, residual=None, add_residual="none", slope=0.01):
    x = sums + (residual if add_residual == "before" else 0)
    sigmoid = 0.5 + 0.5 * np.tanh(x / 2)
    x = {
        "none": x,
        "relu": np.maximum(x, 0),
        "leaky_relu": np.where(x < 0, x * slope, x),
        "sigmoid": sigmoid,
        "silu": x * sigmoid,
    }[activation]
    return x + (residual if add_residual == "after" else 0)


def indexed_neighbours(table, rows, zero_row="none"):
    if zero_row == "none":
        return [[index if index >= 0 else None for index in entry] for entry in table.tolist()]
    padded = [None, *range(rows)] if zero_row == "first" else [*range(rows), None]
    return [[padded[index] for index in entry] for entry in table.tolist()]


def keyed_neighbours(keys, queries, steps, grid=(-1,), outside="missing"):
    gridded = list(grid) != [-1]
    numbers = np.ravel_multi_index(keys.T, grid, mode="wrap") if gridded else keys[:, 0]
    row_of = {key: row for row, key in enumerate(numbers.tolist())}

    def find(key):
        if gridded and outside == "wrap" and key < 0:
            key += math.prod(map(int, grid))
        return row_of.get(key)

    return [[find(wrap(query + step)) for step in steps.tolist()] for query in queries.tolist()]


def _voxels(coords, batch_column):
    """Each row as (batch item, position)."""
    return [
        (row.pop(batch_column) if batch_column >= 0 else 0, tuple(row)) for row in coords.tolist()
    ]


def offset_neighbours(coords, offsets, batch_column=0):
    voxels = _voxels(coords, batch_column)
    row_of = {voxel: row for row, voxel in enumerate(voxels)}

    def moved(position, offset):
        return tuple(position[a] + offset[a] for a in range(3))

    return [[row_of.get((item, moved(at, offset))) for offset in offsets] for item, at in voxels]


def coordinate_neighbours(coords, kernel, batch_column=0, dilation=(1, 1, 1), padding=None):
    return offset_neighbours(coords, tap_offsets(kernel, dilation, padding), batch_column)


def windows(coords, window, shift=(0, 0, 0), batch_column=0):
    """A label for each row's window."""
    bits = 8 * coords.itemsize
    return [
        (item, *(wrap(at[a] + shift[a], bits) // window[a] if window[a] else 0 for a in range(3)))
        for item, at in _voxels(coords, batch_column)
    ]


def softmax(scores):
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def attend(query, key, value, labels, scale=None):
    """Attention among the rows whose labels are equal."""
    query, key, value = (np.asarray(a).astype(np.float64) for a in (query, key, value))
    if scale is None:
        scale = max(query.shape[2], 1) ** -0.5
    members = {}
    for row, label in enumerate(labels):
        members.setdefault(tuple(label), []).append(row)
    output = np.empty(value.shape)
    for rows, head in itertools.product(members.values(), range(query.shape[1])):
        scores = scale * query[rows, head] @ key[rows, head].T
        output[rows, head] = softmax(scores) @ value[rows, head]
    return output


def _row(item, position, batch_column):
    row = list(position)
    if batch_column >= 0:
        row.insert(batch_column, item)
    return tuple(row)


def tap_offsets(kernel, dilation, padding):
    if padding is None:
        padding = [k // 2 * d for k, d in zip(kernel, dilation, strict=True)]
    taps = itertools.product(*map(range, kernel))
    return [[tap[a] * dilation[a] - padding[a] for a in range(3)] for tap in taps]


def _sites_reaching(coords, kernel, stride, batch_column=0, dilation=(1, 1, 1), padding=None):
    """For each voxel and tap, the site whose tap reads that voxel, or None."""

    def site(item, at, offset):
        position, remainders = zip(
            *(divmod(at[a] - offset[a], stride[a]) for a in range(3)), strict=True
        )
        return None if any(remainders) else (item, position)

    offsets = tap_offsets(kernel, dilation, padding)
    return [[site(*voxel, offset) for offset in offsets] for voxel in _voxels(coords, batch_column)]


def strided_neighbours(coords, kernel, out_shape, sort_order=None, batch_column=0, **geometry):
    """The sorted sites, and the neighbours of each."""
    found = {}
    reaching = _sites_reaching(coords, kernel, batch_column=batch_column, **geometry)
    for row, sites in enumerate(reaching):
        for tap, site in enumerate(sites):
            if site and all(0 <= site[1][a] < out_shape[a] for a in range(3)):
                found.setdefault(_row(*site, batch_column), [None] * len(sites))[tap] = row
    sites = sorted(found, key=lambda site: [site[c] for c in sort_order or range(len(site))])
    return sites, [found[site] for site in sites]


def inverse_neighbours(coords, fine_coords, kernel, batch_column=0, **geometry):
    row_of = {voxel: row for row, voxel in enumerate(_voxels(coords, batch_column))}
    reaching = _sites_reaching(fine_coords, kernel, batch_column=batch_column, **geometry)
    return [[row_of.get(site) for site in sites] for sites in reaching]


def convolve_pairs(features, weight, bias, sources, taps, targets, out_rows):
    matrices = weight.astype(np.float64).reshape(
        len(weight), math.prod(weight.shape[1:4]), weight.shape[4]
    )
    output = np.tile(bias.astype(np.float64), (out_rows, 1))
    for source, tap, target in zip(sources, taps, targets, strict=True):
        output[target] += matrices[:, tap] @ features[source]
    return output


def coarse_voxels(coords, factor=(2, 2, 2), batch_column=0):
    return [
        _row(item, [at[a] // factor[a] for a in range(3)], batch_column)
        for item, at in _voxels(coords, batch_column)
    ]


def unique(keys):
    """The sorted keys, and the place of each among them."""
    places = {key: place for place, key in enumerate(sorted(set(keys)))}
    return list(places), [places[key] for key in keys]


def pool(features, parents, out_rows, reduction="mean", empty=0.0):
    members = [[] for _ in range(out_rows)]
    for row, parent in zip(features.astype(np.float64), parents, strict=True):
        members[parent].append(row)
    reduce = {
        "sum": lambda rows: np.sum(rows, axis=0),
        "mean": lambda rows: np.mean(rows, axis=0),
        "mean_with_self": lambda rows: np.sum(rows, axis=0) / (len(rows) + 1),
        "max": lambda rows: np.max(rows, axis=0),
    }[reduction]
    output = np.empty((out_rows, features.shape[1]))
    for parent, rows in enumerate(members):
        output[parent] = reduce(rows) if rows else empty
    return output


def subdivide(coords, keep=None, factor=(2, 2, 2), children=None, batch_column=0):
    """Each child's parent row, and its voxel."""
    offsets = np.reshape(children, (-1, 3)).tolist() if children else list(np.ndindex(*factor))
    parents, voxels = [], []
    for row, (item, at) in enumerate(_voxels(coords, batch_column)):
        for child, offset in enumerate(offsets):
            if keep is None or keep[row, child]:
                position = [wrap(at[a] * factor[a] + offset[a]) for a in range(3)]
                parents.append(row)
                voxels.append(_row(item, position, batch_column))
    return parents, voxels


def quads(flags, neighbours, splits=(0, 1, 2, 0, 2, 3), split_count=1, order="voxel"):
    """The faces, voxels and edges. `neighbours[m][t]` is a row, or None."""
    splits, found = np.reshape(splits, (split_count, -1)).tolist(), []
    for (row, edge), flag in np.ndenumerate(flags):
        ring = neighbours[row][4 * edge : 4 * edge + 4]
        if flag and None not in ring:
            found.append(([ring[place] for place in splits[flag - 1]], row, edge))
    if order == "edge":
        found.sort(key=lambda quad: quad[2])
    return [[quad[field] for quad in found] for field in range(3)]


def marching_cubes(cases, table, keys, steps):
    """Each corner's vertex, and each vertex's cell and edge."""
    corners = [
        (wrap(int(keys[cell]) + int(steps[edge])), cell, edge)
        for cell, case in enumerate(cases)
        for edge in table[case].tolist()
        if edge >= 0
    ]
    welded, faces = unique([key for key, _, _ in corners])
    last = {key: (cell, edge) for key, cell, edge in corners}
    return faces, [last[key][0] for key in welded], [last[key][1] for key in welded]


def dual_marching_cubes(inside, cells):
    """Quads, and each vertex's cell and edges. `inside` and `cells` are sets of grid points."""
    corners = [(k & 1, k >> 1 & 1, k >> 2) for k in range(8)]
    ends = [(0, 1), (1, 5), (4, 5), (0, 4), (2, 3), (3, 7), (6, 7), (2, 6)]
    ends += [(0, 2), (1, 3), (5, 7), (4, 6)]

    def moved(point, step, sign=1):
        return tuple(a + sign * b for a, b in zip(point, step, strict=True))

    def pieces(members, reach):
        """Corners, grouped by paths of steps along at most `reach` axes."""
        groups = []
        for k in members:
            near = [g for g in groups if any((k ^ other).bit_count() <= reach for other in g)]
            groups = [g for g in groups if g not in near] + [{k}.union(*near)]
        return groups

    def loops(marked):
        """A patch parts one piece of the marked corners from one piece of the others."""
        borders = (
            [e for e, (a, b) in enumerate(ends) if {a, b} & own and {a, b} & other]
            for own in pieces(marked, 1)
            for other in pieces(set(range(8)) - marked, 2)
        )
        return sorted(filter(None, borders))

    def marked(cell):
        return {k for k in range(8) if moved(cell, corners[k]) in inside}

    def across(cell):
        """The next cell, if just one face is cut twice, and most corners are inside."""
        own, found = marked(cell), []
        for axis, side in itertools.product(range(3), range(2)):
            face = [k for k in own if corners[k][axis] == side]
            if len(face) == 2 and (face[0] ^ face[1]).bit_count() == 2:
                found.append(moved(cell, corners[1 << axis], 2 * side - 1))
        return found[0] if len(found) == 1 and len(own) > 4 else None

    patches, vertex = [], {}
    for cell in sorted(cells):
        is_flipped = across(cell) in cells and across(across(cell))
        for edges in loops(set(range(8)) - marked(cell) if is_flipped else marked(cell)):
            vertex |= {(cell, ends[edge]): len(patches) for edge in edges}
            patches.append((cell, edges))
    quads = []
    for cell in sorted(cells):
        for axis, ring in enumerate([(4, 0, 2, 6), (5, 1, 0, 4), (2, 0, 1, 3)]):
            quad = [vertex.get((moved(cell, corners[k], -1), (k, k + 2**axis))) for k in ring]
            if None not in quad:
                quads.append(quad if cell in inside else quad[::-1])
    return np.array(quads, np.int64).reshape(-1, 4), patches
