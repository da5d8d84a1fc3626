"""What each form must give or refuse, on any input at all, from the oracles and docs/ops.md."""

import collections
import math

import numpy as np
import oracles

from companionforge_rewrite import cube_cases

GEOMETRY = ("batch_column", "dilation", "padding")
CHILDREN = ("batch_column", "factor", "children")
ROUNDING = {"float32": 1e-5, "float16": 2**-9, "bfloat16": 2**-6}
NAMES_A_ROW = r"row \d+"


class RefusedError(Exception):
    """Its text is a pattern that the kernel's message must hold."""


def outcome(op_type, form, attributes, inputs):
    """The outputs, but for the trailing sizes."""
    sizes = {}
    for operand, array in zip(form.inputs, inputs, strict=True):
        for axis, size in zip(operand.axes, array.shape, strict=True):
            require(sizes.setdefault(axis, size) == size, rf"has \d+ {axis}, but")
    if attributes.get("own_taps") and form.name == "keyed":
        require(sizes.get("out_rows", sizes["rows"]) == sizes["rows"], "own_taps")
    return OPS[op_type](form.name, attributes, *inputs)


def require(condition, message=NAMES_A_ROW):
    if not condition:
        raise RefusedError(message)


def some(attributes, *names):
    return {name: attributes[name] for name in names}


def sharing(keys):
    """For each row, all that have its key."""
    labels, rows = [str(key) for key in keys.tolist()], collections.defaultdict(list)
    for row, label in enumerate(labels):
        rows[label].append(row)
    return [rows[label] for label in labels]


def require_equal(values, rows):
    first, *later = values[rows].astype(np.float64).reshape(len(rows), -1)
    slack = ROUNDING.get(values.dtype.name, 0) * max(abs(first[np.isfinite(first)]), default=0)
    require(all(np.allclose(row, first, 0, slack, equal_nan=True) for row in later))


def settled(attributes, keys, neighbours, values=None, is_read=None, has_strays=False):
    """The row that each tap reads, given any with the right key."""
    repeats, groups = attributes["repeats"], sharing(keys)
    has_repeats = any(len(rows) > 1 for rows in groups)
    if not (has_repeats or has_strays):
        return neighbours
    require(repeats != "error" or not has_repeats)
    own_taps, winner = attributes.get("own_taps") or (), -(repeats in ("last", "equal"))

    def read(row, tap, found):
        if tap in own_taps:
            return row
        if found is None:
            return None
        if repeats == "equal" and values is not None and (is_read is None or is_read(row, tap)):
            require_equal(values, groups[found])
        return groups[found][winner]

    return [[read(m, *tap) for tap in enumerate(taps)] for m, taps in enumerate(neighbours)]


def indices(array, length):
    require(((-length <= array) & (array < length)).all())
    return array % max(length, 1)


def inside(coords, attributes):
    """Whether all are in the grid. Those that are not must be above `least`."""
    if not attributes["lower"]:
        return True
    coords = np.reshape(coords, (-1, len(attributes["lower"])))
    least = attributes.get("least") or attributes["lower"]
    require(((least <= coords) & (coords < attributes["upper"])).all())
    return (attributes["lower"] <= coords).all()


def among_strays(attributes, coords, origins, offsets):
    """Each row's key in the original, and the row at each offset from each origin."""
    lower, upper, column = (attributes[name] for name in ("lower", "upper", "batch_column"))
    offsets = np.array(offsets, np.int64).reshape(-1, 3)
    offsets = offsets if column < 0 else np.insert(offsets, column, 0, axis=1)
    origins = np.array(origins, np.int64).reshape(-1, len(lower))
    if (digits := attributes["key_digits"]) is None:
        coords, origins = (np.where(x < lower, x - lower + upper, x) for x in (coords, origins))

    def key(voxel, clamps=False):
        if digits is None:
            return tuple(voxel)
        found = []
        for *strides, constant, size in np.reshape(digits, (-1, len(lower) + 2)).tolist():
            digit = int(voxel @ strides) + constant
            found.append(digit if digit >= 0 or not size else 0 if clamps else digit + size)
            if size and not 0 <= found[-1] < size:
                return None
        return tuple(found)

    def find(voxel):
        checked = (digits and attributes["checked_columns"]) or ()
        is_wanted = all(lower[c] <= voxel[c] < upper[c] for c in checked)
        return row_of.get(key(voxel, attributes["clamp_queries"])) if is_wanted else None

    require(None not in (keys := [key(voxel) for voxel in coords]))
    row_of = {cell: row for row, cell in enumerate(keys)}
    return np.array(keys), [list(map(find, origin + offsets)) for origin in origins]


def row_count(count):
    require(0 <= count < 2**29, "an output would have")
    return int(count)


def reach(keys, attributes):
    require(len(keys) <= (attributes["max_rows"] or math.inf), "more than max_rows")


def by_keys(attributes, keys, queries, steps, grid, is_read=True):
    """Each row's cell, and the neighbours."""
    reach(keys, attributes)
    cells = keys
    if (shape := grid.tolist()) != [-1]:
        require(min(shape) >= 0 and (size := math.prod(shape)) < 2**63, "grid is")
        cells = np.stack(list(map(indices, keys.T, shape)), axis=1)
        if attributes["outside"] == "wrap":
            indices((queries[:, None] + steps)[is_read], size)
    if not len(keys):
        return cells, [[None] * len(steps)] * len(queries)
    return cells, oracles.keyed_neighbours(keys, queries, steps, shape, attributes["outside"])


def strided(attributes, coords, kernel, out_shape):
    inside(coords, attributes)
    geometry = some(attributes, *GEOMETRY, "stride", "sort_order")
    sites, neighbours = oracles.strided_neighbours(coords, kernel, out_shape.tolist(), **geometry)
    if attributes["batch_limits"] and (column := attributes["batch_column"]) >= 0:
        least, greatest = attributes["batch_limits"]
        require(all(least <= site[column] <= greatest for site in sites))
    return sites, neighbours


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
    require(
        parents == [parent for parent in parents[::count] for _ in range(count)]
    )  # or it wrapped
    return copies


def require_equal_families(attributes, coords, features, neighbours):
    count = math.prod(attributes["factor"])
    families = sharing(coords[::count])
    for parent in {row // count for taps in neighbours for row in taps if row is not None}:
        require_equal(features.reshape(len(families), -1), families[parent])


def with_sums(attributes, keys, features, neighbours):
    """The sum of each row's equals goes after the features, and all but own taps read those."""
    groups, own_taps = sharing(keys), attributes.get("own_taps") or ()
    features = features.astype(np.float64)
    sums = np.reshape([features[rows].sum(0) for rows in groups], features.shape)
    return np.concatenate([features, sums]), [
        [row if row is None or tap in own_taps else len(sums) + row for tap, row in enumerate(taps)]
        for taps in neighbours
    ]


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
    keys = rest[0]
    if form == "indexed":
        if attributes["zero_row"] == "none":
            require((rest[0] < rows).all())
        else:
            indices(rest[0], rows + 1)
        neighbours = oracles.indexed_neighbours(rest[0], rows, attributes["zero_row"])
    elif form == "keyed":
        keys, neighbours = by_keys(attributes, *rest)
    elif form == "searched":
        keys, queries, wanted = rest
        reach(keys, attributes)
        row_of = {key: row for row, key in enumerate(keys.tolist())}
        asked = np.where(wanted, queries.astype(object), None)
        neighbours = [list(map(row_of.get, taps)) for taps in asked]
    elif form == "strided":
        sites, neighbours = strided(attributes, rest[0], kernel, rest[1])
        extra = [sites]
    elif form == "inverse":
        inside(rest[1], attributes)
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
        neighbours = oracles.coordinate_neighbours(rest[0], kernel, **some(attributes, *GEOMETRY))
    has_strays = "least" in attributes and not inside(keys, attributes)
    if has_strays:
        origins = keys
        if form == "strided":
            column = attributes["batch_column"]
            stride = np.insert(attributes["stride"], [column] * (column >= 0), 1)
            origins = np.reshape(sites, (-1, len(stride))) * stride
        offsets = oracles.tap_offsets(kernel, attributes["dilation"], attributes["padding"])
        keys, neighbours = among_strays(attributes, keys, origins, offsets)
    if form != "indexed":
        values = features
        if form == "subdivided" and len(keys) and not (attributes["own_taps"] or has_strays):
            values = None
            if attributes["repeats"] == "equal":
                require_equal_families(attributes, keys, features, neighbours)
        neighbours = settled(attributes, keys, neighbours, values, has_strays=has_strays)
    if attributes.get("keep_neighbours"):
        extra = [[[-1 if row is None else row for row in taps] for taps in neighbours]]
    if attributes.get("repeats") == "sum":
        features, neighbours = with_sums(attributes, keys, features, neighbours)
    sums = oracles.convolve(features, weight, bias, neighbours)
    return [oracles.epilogue(sums, **finish), *extra]


def attention(form, attributes, query, key, value, groups):
    if form == "indexed":
        groups = indices(groups, len(query))[:, None]
    elif form == "coordinate":
        groups = oracles.windows(groups, **some(attributes, "window", "shift", "batch_column"))
    elif attributes["last_digit"] == "slot":
        return attention_by_slot(attributes, (query, key, value), groups)
    labels = list(map(tuple, groups))
    largest = max(collections.Counter(labels).values(), default=0)
    require(largest <= (attributes.get("max_window") or math.inf))
    firsts = {label: row for row, label in reversed(list(enumerate(labels)))}
    output = oracles.attend(query, key, value, labels, attributes["scale"])
    return [output, [firsts[label] for label in labels]]


def attention_by_slot(attributes, layer, groups):
    slots = sharing(groups)
    for rows in filter(lambda rows: len(rows) > 1, slots):
        require(attributes["repeats"] == "equal")
        for values in layer:
            require_equal(values, rows)
    owners, places = np.unique(np.int64([rows[0] for rows in slots]), return_inverse=True)
    once = [values[owners] for values in (*layer, groups[:, :-1])]
    output, firsts = attention("keyed", attributes | {"last_digit": "window"}, *once)
    return [output[places], owners[firsts][places]]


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
    are_inside = inside(coarse, attributes), inside(cells, attributes)
    require(attributes["orphans"] == "zero" or len(features) or not cells)
    stand_in = {"zero": len(features), "first": 0, "last": len(features) - 1}[attributes["orphans"]]
    row_of = {tuple(voxel): row for row, voxel in enumerate(coarse.tolist())}
    padded = np.pad(features.astype(np.float64), [(0, 1), (0, 0)])
    keys, found = coarse, [[row_of.get(cell)] for cell in cells]
    if not all(are_inside):
        keys, found = among_strays(attributes, coarse, cells, [0, 0, 0])
    parents = settled(attributes, keys, found, features)
    return [padded[[stand_in if row is None else row for (row,) in parents]]]


def subdivide(form, attributes, features, coords, keep=None):
    parents, children = oracles.subdivide(coords, keep, **some(attributes, *CHILDREN))
    return [features[parents], children]


def mesh(form, attributes, first, *rest):
    if form == "case_table":
        table, keys, steps = rest
        require((table[indices(first, len(table))] < len(steps)).all())
        return oracles.marching_cubes(first, table, keys, steps)
    if form == "dual_marching":
        return dual_marching(attributes, first, *rest)
    has_strays = False
    if form == "dual_indexed":
        neighbours = oracles.indexed_neighbours(rest[0], len(first))
    elif form == "dual_keyed":
        keys, neighbours = by_keys(attributes, *rest, is_read=first.repeat(4, axis=1) != 0)
    else:
        has_strays = not inside(keys := rest[0], attributes)
        rings = np.reshape(attributes["rings"], (-1, 3)).tolist()
        neighbours = oracles.offset_neighbours(rest[0], rings, attributes["batch_column"])
        if has_strays:
            keys, neighbours = among_strays(attributes, keys, keys, rings)
    if form != "dual_indexed":

        def is_read(row, tap):
            return first[row, tap // 4] and None not in found[row][tap // 4 * 4 :][:4]

        neighbours = settled(attributes, keys, found := neighbours, first, is_read, has_strays)
    require(((first >= 0) & (first <= attributes["split_count"])).all())
    return oracles.quads(first, neighbours, **some(attributes, "splits", "split_count", "order"))


def dual_marching(attributes, cell_keys, corner_keys, is_inside, touches, strides):
    """Keys that collide describe no grid, so this follows the tables and not the geometry."""
    steps = (cube_cases.CORNERS @ strides).tolist()

    def rows_of(keys, queries, values=None):
        row_of = {key: row for row, key in enumerate(keys.tolist())}
        found = settled(attributes, keys, [list(map(row_of.get, q)) for q in queries], values)
        return [[-1 if row is None else row for row in rows] for rows in found]

    cells = np.unique((corner_keys[:, None] - steps)[touches != 0]).tolist()
    around = [[oracles.wrap(cell + step) for step in steps] for cell in cells]
    corners = dict(zip(cells, rows_of(corner_keys, around, is_inside), strict=True))
    cell_row = dict(zip(cells, rows_of(cell_keys, [cells])[0], strict=True))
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
            patches.append([cell, cell_row[cell], cases[cell], patch])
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
