import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernels.backends import run
from kernels.samples import (
    INT64,
    assert_count,
    assert_integers,
    clouds,
    examples,
    integers,
    seeds,
    voxels,
)

from companionforge_rewrite import cube_cases
from companionforge_rewrite.errors import InputError

pytestmark = pytest.mark.usefixtures("backend")

RINGS = [
    *([0, 0, 0], [0, 0, 1], [0, 1, 1], [0, 1, 0]),
    *([0, 0, 0], [-1, 0, 0], [-1, 0, -1], [0, 0, -1]),
    *([0, 0, 0], [0, 1, 0], [1, 1, 0], [1, 0, 0]),
]
layouts = st.builds(
    lambda splits, order: splits | {"order": order},
    st.sampled_from([{}, {"splits": (0, 1, 2, 3, 3, 2, 1, 0, 1, 1, 0, 2), "split_count": 3}]),
    st.sampled_from(["voxel", "edge"]),
)


def extract(form, *inputs, **attributes):
    return run("MeshTopologyExtract", form, *inputs, **attributes)


def random_flags(rows, layout, edges=3, dtype=np.int64):
    choices = layout.get("split_count", 1) + 1
    return np.random.default_rng(rows).integers(0, choices, (rows, edges), dtype)


def assert_quads(outputs, flags, neighbours, layout):
    wanted = oracles.quads(flags, neighbours, **layout)
    for actual, field in zip(outputs[:3], wanted, strict=True):
        assert_integers(actual, field)
    assert outputs[0].shape[1] == (4 if "splits" in layout else 6)
    assert_count(outputs[3], len(wanted[0]))


class TestDual:
    @examples
    @given(seeds, st.sampled_from([0, 1, 30, 2100]), st.integers(0, 4), integers, layouts)
    def test_indexed_copies_any_entry(self, seed, rows, edges, dtype, layout):
        most = np.iinfo(dtype).max
        table = np.random.default_rng(seed).integers(-most // 9, most, (rows, 4 * edges), dtype)
        flags = random_flags(rows, layout, edges, dtype)
        outputs = extract("dual_indexed", flags, table, **layout)
        assert_quads(outputs, flags, oracles.indexed_neighbours(table, rows), layout)

    @examples
    @given(seeds, layouts, st.sampled_from([((-1,), "missing"), ((900,), "wrap")]))
    def test_keyed(self, seed, layout, lookup):
        rng, (grid, outside) = np.random.default_rng(seed), lookup
        keys = voxels(seed, (900,), 0.8)
        inputs = keys, rng.integers(0, 800, len(keys)), rng.integers(-99, 99, 12), np.array(grid)
        flags = random_flags(len(keys), layout)
        outputs = extract("dual_keyed", flags, *inputs, outside=outside, **layout)
        assert_quads(outputs, flags, oracles.keyed_neighbours(*inputs, outside), layout)

    @staticmethod
    def check_coordinate(coords, layout, batch_column=0):
        flags = random_flags(len(coords), layout, dtype=coords.dtype)
        geometry = {"rings": np.ravel(RINGS), "batch_column": batch_column}
        outputs = extract("dual_coordinate", flags, coords, **geometry, **layout)
        assert_quads(outputs, flags, oracles.offset_neighbours(coords, RINGS, batch_column), layout)

    @examples
    @given(clouds(), layouts)
    def test_coordinate(self, cloud, layout):
        self.check_coordinate(cloud[0], layout, cloud[1])

    @pytest.mark.parametrize("order", ["voxel", "edge"])
    def test_many_blocks(self, order):
        self.check_coordinate(voxels(0, (2, 15, 15, 15), 0.8), {"order": order})

    def test_the_ends_of_an_axis_do_not_meet(self):
        self.check_coordinate(voxels(0, fill=0.8) + (INT64.max - 2), {})

    def test_only_a_flagged_edge_may_not_leave_the_grid(self):
        inputs = [[0], [1]], [0, 1], [0, 0, 0, 0, 8, 0, 0, 0, 0, 0, 0, 9], [8]
        faces, *_ = extract("dual_keyed", [[0, 0, 0], [1, 0, 0]], *inputs, outside="wrap")
        assert_integers(faces, [[1] * 6])
        with pytest.raises(InputError, match="row 1 of queries reads key 10, outside a grid of 8"):
            extract("dual_keyed", [[0, 0, 0], [1, 0, 1]], *inputs, outside="wrap")

    @pytest.mark.parametrize("order", ["voxel", "edge"])
    @pytest.mark.parametrize("flag", [-1, 2, 2**32])
    def test_refuses_the_first_bad_flag(self, flag, order):
        flags = np.zeros((5000, 2), np.int64)
        flags[[3000, 3001, 4500], [1, 0, 0]] = flag
        message = rf"row 3000 of flags is \[0, {flag}\], but flags run from 0 to split_count=1"
        with pytest.raises(InputError, match=message):
            extract("dual_indexed", flags, np.full((5000, 8), -1), order=order)

    @pytest.mark.parametrize(
        ("attributes", "message"),
        [({}, "row 1 repeats the key 5 of row 0"), ({"max_rows": 1}, "more than max_rows=1")],
    )
    def test_keyed_refusals(self, attributes, message):
        with pytest.raises(InputError, match=message):
            extract("dual_keyed", [[0], [0]], [[5], [5]], [5, 5], [0] * 4, [-1], **attributes)

    @pytest.mark.parametrize(
        ("z", "message"),
        [
            (3, r"row 1 repeats the voxel \[0, 1, 2, 3\] of row 0"),
            (4, "row 1 of coords .* outside"),
        ],
    )
    def test_coordinate_refusals(self, z, message):
        attributes = {"rings": [0] * 12, "lower": (0, 0, 0, 0), "upper": (1, 4, 4, 4)}
        with pytest.raises(InputError, match=message):
            extract("dual_coordinate", [[0], [0]], [[0, 1, 2, 3], [0, 1, 2, z]], **attributes)


class TestCaseTable:
    @examples
    @given(
        seeds,
        st.sampled_from([0, 1, 40, 1500]),
        st.sampled_from([0, 1, 15]),
        st.sampled_from([0, -300, INT64.max - 20]),
        st.sampled_from([1, 1 << 20, 1 << 50]),
        integers,
    )
    def test_matches_the_oracle(self, seed, rows, slots, origin, spacing, dtype):
        rng = np.random.default_rng(seed)
        inputs = (
            rng.integers(-16, 16, rows, dtype),
            rng.integers(-9, 12, (16, slots)),
            origin + spacing * rng.integers(0, rows + 1, rows),
            spacing * rng.integers(-30, 30, 12),
        )
        faces, cells, edges, corners, vertices = extract("case_table", *inputs)
        wanted = oracles.marching_cubes(*inputs)
        for actual, field in zip((faces, cells, edges), wanted, strict=True):
            assert_integers(actual, field)
        assert_count(corners, len(faces))
        assert_count(vertices, len(cells))

    def test_an_unused_entry_needs_no_step(self):
        faces, *_ = extract("case_table", [0], [[1, -1, 0], [0, 0, 2]], [0], [0, 1])
        assert_integers(faces, [1, 0])

    @pytest.mark.parametrize(
        ("case", "message"),
        [
            (2, "row 1 of cases has index 2, but there are 2 cases"),
            (-3, "row 1 of cases has index -3"),
            (1, "row 1 has case 1, which lists edge 2, but there are 2 steps"),
        ],
    )
    def test_refusals(self, case, message):
        with pytest.raises(InputError, match=message):
            extract("case_table", [0, case], [[1, -1, 0], [0, 0, 2]], [0, 0], [0, 1])


@examples
@given(seeds, st.floats(0, 1), st.sampled_from([1, 0.9]), integers)
def test_dual_marching_cubes(seed, fill, share, dtype):
    rng, strides = np.random.default_rng(seed), np.array([100, 10, 1])
    corners, given_cells = voxels(seed, (6, 6, 6), 0.9), voxels(seed + 1, (5, 5, 5))
    inside, exists = rng.random(len(corners)) < fill, rng.random((7, 7, 7)) < share
    touches = exists[tuple((corners[:, None] - cube_cases.CORNERS + 1).transpose(2, 0, 1))]
    quads, patches, corner_rows, *counts = run(
        "MeshTopologyExtract",
        "dual_marching",
        given_cells @ strides,
        corners @ strides,
        inside.astype(dtype),
        touches.astype(dtype) * inside[:, None],
        strides,
    )
    wanted, vertices = oracles.dual_marching_cubes(
        set(map(tuple, corners[inside].tolist())),
        set(map(tuple, (np.argwhere(exists) - 1).tolist())),
    )
    assert_integers(quads, wanted)
    assert counts == [len(wanted), len(vertices)]
    cell_row, corner_row = ({tuple(p): n for n, p in enumerate(x)} for x in (given_cells, corners))
    for (key, row, case, patch), rows, (cell, edges) in zip(
        patches, corner_rows, vertices, strict=True
    ):
        assert (key, row) == (cell @ strides, cell_row.get(cell, -1))
        assert np.flatnonzero(cube_cases.PATCHES[case] == patch).tolist() == edges
        assert rows.tolist() == [corner_row.get(tuple(p), -1) for p in cell + cube_cases.CORNERS]
