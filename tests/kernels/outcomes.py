"""What each form must give or refuse, on any input at all, from the oracles and docs/ops.md."""

import collections
import math

import numpy as np
import oracles

from companionforge_rewrite import cube_cases

GEOMETRY = ("batch_column", "dilation", "padding")
CHILDREN = ("batch_column", "factor", "children")
NAMES_A_ROW = r"row \d+"


class RefusedError(Exception):
    """Its text is a pattern that the kernel's message must hold."""


def outcome(op_type, form, attributes, inputs):
    """The outputs, but for the trailing sizes."""
    sizes = {}
    for operand, array in zip(form.inputs, inputs, strict=True):
        for axis, size in zip(operand.axes, array.shape, strict=True):
            require(sizes.setdefault(axis, size) == size, rf"has \d+ {axis}, but")
    return OPS[op_type](form.name, attributes, *inputs)


def require(condition, message=NAMES_A_ROW):
    if not condition:
        raise RefusedError(message)


def some(attributes, *names):
    return {name: attributes[name] for name in names}


def distinct(rows):
    require(len(np.unique(rows, axis=0)) == len(rows))


def indices(array, length):
    require(((-length <= array) & (array < length)).all())
    return array % max(length, 1)


def inside(coords, attributes):
    if attributes["lower"]:
        coords = np.reshape(coords, (-1, len(attributes["lower"])))
        require(((attributes["lower"] <= coords) & (coords < attributes["upper"])).all())


def row_count(count):
    require(0 <= count < 2**29, "an output would have")
    return int(count)


def reach(keys, attributes):
    require(len(keys) <= (attributes["max_rows"] or math.inf), "more than max_rows")


def by_keys(attributes, keys, queries, steps, grid, is_read=True):
    reach(keys, attributes)
    if (shape := grid.tolist()) == [-1]:
        distinct(keys)
    else:
        require(min(shape) >= 0 and (size := math.prod(shape)) < 2**63, "grid is")
        distinct(np.stack(list(map(indices, keys.T, shape)), axis=1))
        if attributes["outside"] == "wrap":
            indices((queries[:, None] + steps)[is_read], size)
    if not len(keys):
        return [[None] * len(steps)] * len(queries)
    return oracles.keyed_neighbours(keys, queries, steps, shape, attributes["outside"])


def strided(attributes, coords, kernel, out_shape):
    inside(coords, attributes)
    geometry = some(attributes, *GEOMETRY, "stride", "sort_order")
    return oracles.strided_neighbours(coords, kernel, out_shape.tolist(), **geometry)


def check_families(attributes, features, coords):
    """Return how many rows of coords share each row of features."""
    count = math.prod(attributes["factor"])
    require(len(coords) % count == 0, "for each parent")
    copies = count if attributes["reads"] == "parents" else 1
    require(len(features) * copies == len(coords), "coords calls for")
    parents = oracles.coarse_voxels(coords, **some(attributes, "factor", "batch_column"))
    firsts = np.array(parents[::count], np.int64).reshape(-1, coords.shape[1])
    _, children = oracles.subdivide(firsts, **some(attributes, *CHILDREN))
    require(children == list(map(tuple, coords.tolist())))
    require(len(set(parents)) == len(firsts))  # or a family has wrapped round the integers
    return copies


def convolution(form, attributes, features, weight, bias, *rest):
    kernel, extra, rows = weight.shape[1:4], [], len(features)
    finish = some(attributes, "activation", "slope")
    if attributes.get("add_residual", "none") != "none":
        *rest, residual = rest
        finish |= some(attributes, "add_residual") | {"residual": residual.astype(np.float64)}
    if form == "pairs":
        lengths = rows, math.prod(kernel), row_count(rest[3])
        pairs = map(indices, rest, lengths)
        sums = oracles.convolve_pairs(features, weight, bias, *pairs, lengths[2])
        return [oracles.epilogue(sums, **finish)]
    if form == "indexed":
        if attributes["zero_row"] == "none":
            require((rest[0] < rows).all())
        else:
            indices(rest[0], rows + 1)
        neighbours = oracles.indexed_neighbours(rest[0], rows, attributes["zero_row"])
    elif form == "keyed":
        neighbours = by_keys(attributes, *rest)
    elif form == "searched":
        keys, queries, wanted = rest
        reach(keys, attributes)
        distinct(keys)
        row_of = {key: row for row, key in enumerate(keys.tolist())}
        asked = np.where(wanted, queries.astype(object), None)
        neighbours = [list(map(row_of.get, taps)) for taps in asked]
    elif form == "strided":
        distinct(rest[0])
        sites, neighbours = strided(attributes, rest[0], kernel, rest[1])
        extra = [sites]
    elif form == "inverse":
        inside(rest[1], attributes)
        distinct(rest[0])
        corners = np.delete(rest[0], [c for c in [attributes["batch_column"]] if c >= 0], axis=1)
        require(
            all(x == oracles.wrap(x) for x in (corners.astype(object) * attributes["stride"]).flat)
        )
        geometry = some(attributes, *GEOMETRY, "stride")
        neighbours = oracles.inverse_neighbours(*rest, kernel, **geometry)
    else:
        if form == "subdivided":
            features = features.repeat(check_families(attributes, features, rest[0]), axis=0)
        inside(rest[0], attributes)
        distinct(rest[0])
        neighbours = oracles.coordinate_neighbours(rest[0], kernel, **some(attributes, *GEOMETRY))
    if attributes.get("keep_neighbours"):
        extra = [[[-1 if row is None else row for row in taps] for taps in neighbours]]
    sums = oracles.convolve(features, weight, bias, neighbours)
    return [oracles.epilogue(sums, **finish), *extra]


def attention(form, attributes, query, key, value, groups):
    if form == "indexed":
        groups = indices(groups, len(query))[:, None]
    elif form == "coordinate":
        groups = oracles.windows(groups, **some(attributes, "window", "shift", "batch_column"))
    elif attributes["last_digit"] == "slot":
        distinct(groups)
        groups = groups[:, :-1]
    labels = list(map(tuple, groups))
    largest = max(collections.Counter(labels).values(), default=0)
    require(largest <= (attributes.get("max_window") or math.inf))
    firsts = {label: row for row, label in reversed(list(enumerate(labels)))}
    output = oracles.attend(query, key, value, labels, attributes["scale"])
    return [output, [firsts[label] for label in labels]]


def downsample(form, attributes, features, groups, size=None):
    reduction = attributes["reduction"]
    if form == "indexed":
        parents = indices(groups, count := row_count(size))
        return [oracles.pool(features, parents, count, reduction, attributes["empty"])]
    if form == "strided":
        # Pooling takes repeats, which the oracle's one row for each tap cannot hold.
        reached = [strided(attributes, row[None], attributes["kernel"], size)[0] for row in groups]
        keys, _ = strided(attributes, groups, attributes["kernel"], size)
        places = {site: place for place, site in enumerate(keys)}
        labels = [places[site] for sites in reached for site in sites]
        parents = [max(map(places.get, sites), default=-1) for sites in reached]
        features = features.repeat(np.array(list(map(len, reached)), np.int64), axis=0)
    else:
        if form == "coordinate":
            groups = oracles.coarse_voxels(groups, **some(attributes, "factor", "batch_column"))
        keys, parents = oracles.unique(list(map(tuple, groups)))
        labels = parents
    counts = np.bincount(np.array(labels, np.int64))
    return [oracles.pool(features, labels, len(keys), reduction), keys, parents, counts]


def upsample(form, attributes, features, coarse, fine=None):
    if form == "indexed":
        return [features[indices(coarse, len(features))]]
    cells = oracles.coarse_voxels(fine, **some(attributes, "factor", "batch_column"))
    inside(coarse, attributes)
    inside(cells, attributes)
    distinct(coarse)
    require(attributes["orphans"] == "zero" or len(features) or not cells)
    stand_in = {"zero": len(features), "first": 0, "last": len(features) - 1}[attributes["orphans"]]
    row_of = {tuple(voxel): row for row, voxel in enumerate(coarse.tolist())}
    padded = np.pad(features.astype(np.float64), [(0, 1), (0, 0)])
    return [padded[[row_of.get(cell, stand_in) for cell in cells]]]


def subdivide(form, attributes, features, coords, keep=None):
    parents, children = oracles.subdivide(coords, keep, **some(attributes, *CHILDREN))
    return [features[parents], children]


def mesh(form, attributes, first, *rest):
    if form == "case_table":
        table, keys, steps = rest
        require((table[indices(first, len(table))] < len(steps)).all())
        return oracles.marching_cubes(first, table, keys, steps)
    if form == "dual_marching":
        return dual_marching(first, *rest)
    if form == "dual_indexed":
        neighbours = oracles.indexed_neighbours(rest[0], len(first))
    elif form == "dual_keyed":
        neighbours = by_keys(attributes, *rest, is_read=first.repeat(4, axis=1) != 0)
    else:
        inside(rest[0], attributes)
        distinct(rest[0])
        rings = np.reshape(attributes["rings"], (-1, 3)).tolist()
        neighbours = oracles.offset_neighbours(rest[0], rings, attributes["batch_column"])
    require(((first >= 0) & (first <= attributes["split_count"])).all())
    return oracles.quads(first, neighbours, **some(attributes, "splits", "split_count", "order"))


def dual_marching(cell_keys, corner_keys, is_inside, touches, strides):
    """Keys that collide describe no grid, so this follows the tables and not the geometry."""
    distinct(cell_keys)
    distinct(corner_keys)
    steps = (cube_cases.CORNERS @ strides).tolist()
    cell_row, corner_row = (
        {k: n for n, k in enumerate(x.tolist())} for x in (cell_keys, corner_keys)
    )
    corners = {
        cell: [corner_row.get(oracles.wrap(cell + step), -1) for step in steps]
        for cell in np.unique((corner_keys[:, None] - steps)[touches != 0]).tolist()
    }
    signs = {
        cell: sum(1 << k for k, row in enumerate(rows) if row >= 0 and is_inside[row])
        for cell, rows in corners.items()
    }
    signs = {cell: sign for cell, sign in signs.items() if cube_cases.PATCH_COUNTS[sign]}
    cases, firsts, patches, quads = {}, {}, [], []
    for cell, sign in signs.items():
        across = signs.get(oracles.wrap(cell + int(cube_cases.FACING[sign] @ strides)), 0)
        is_flipped = cube_cases.IS_AMBIGUOUS[sign] and cube_cases.IS_AMBIGUOUS[across]
        cases[cell], firsts[cell] = 255 - sign if is_flipped else sign, len(patches)
        for patch in range(cube_cases.PATCH_COUNTS[cases[cell]]):
            patches.append([cell, cell_row.get(cell, -1), cases[cell], patch])
    for cell, sign in signs.items():
        for axis in np.flatnonzero(cube_cases.IS_CUT[sign]):
            ring = [oracles.wrap(cell - steps[k]) for k in cube_cases.RINGS[axis]]
            if all(other in signs for other in ring):
                edges = zip(ring, cube_cases.RING_EDGES[axis], strict=True)
                quad = [firsts[c] + int(cube_cases.PATCHES[cases[c], edge]) for c, edge in edges]
                quads.append(quad if sign & 1 else quad[::-1])
    return [quads, patches, [corners[cell] for cell, *_ in patches]]


OPS = {
    "SparseConv3D": convolution,
    "SparseWindowAttention": attention,
    "SparseDownsample": downsample,
    "SparseUpsample": upsample,
    "SparseSubdivide": subdivide,
    "MeshTopologyExtract": mesh,
}
