import numpy as np
import onnx_ir as ir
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
    features,
    seeds,
    triples,
    voxels,
)

from companionforge_rewrite import kernels
from companionforge_rewrite.errors import ContractError, InputError
from companionforge_rewrite.registry.conv import ACTIVATIONS

pytestmark = pytest.mark.usefixtures("backend")

CUBE = (3, 3, 3)


def layer(rows, kernel=CUBE, in_channels=3, out_channels=5, dtype=np.float32):
    rng = np.random.default_rng(rows)
    shapes = (rows, in_channels), (out_channels, *kernel, in_channels), (out_channels,)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def convolve(form, *inputs, **attributes):
    (output,) = run("SparseConv3D", form, *inputs, **attributes)
    return output


def assert_convolves(output, operands, neighbours, tolerance=2e-4):
    wanted = oracles.convolve(*operands, neighbours)
    assert (output.dtype, output.shape) == (operands[0].dtype, wanted.shape)
    np.testing.assert_allclose(output.astype(np.float64), wanted, rtol=tolerance, atol=2e-4)


def check_coordinate(coords, kernel=CUBE, **attributes):
    operands = layer(len(coords), kernel)
    output = convolve("coordinate", *operands, coords, **attributes)
    assert_convolves(output, operands, oracles.coordinate_neighbours(coords, kernel, **attributes))


def check_keyed(keys, queries, steps, grid=(-1,), **attributes):
    indices = [np.array(values, np.int64) for values in (keys, queries, steps, grid)]
    indices[0] = indices[0].reshape(len(keys), len(grid))
    operands = layer(len(keys), (1, 1, len(steps)))
    output = convolve("keyed", *operands, *indices, **attributes)
    assert_convolves(output, operands, oracles.keyed_neighbours(*indices, **attributes))


@pytest.mark.parametrize(
    ("in_channels", "out_channels"),
    [(1, 1), (3, 8), (16, 16), (5, 23), (100, 40), (7, 123), (0, 4), (4, 0)],
)
def test_any_channel_count(in_channels, out_channels):
    coords = voxels(0)
    operands = layer(len(coords), CUBE, in_channels, out_channels)
    output = convolve("coordinate", *operands, coords)
    assert_convolves(output, operands, oracles.coordinate_neighbours(coords, CUBE))


@pytest.mark.parametrize(("dtype", "half_ulp"), [("FLOAT16", 2**-11), ("BFLOAT16", 2**-8)])
def test_halves_are_summed_in_float32_and_rounded_once(dtype, half_ulp):
    coords = voxels(0)
    operands = layer(len(coords), in_channels=40, dtype=ir.DataType[dtype].numpy())
    output = convolve("coordinate", *operands, coords)
    assert_convolves(output, operands, oracles.coordinate_neighbours(coords, CUBE), half_ulp)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("row", [0, 17, -1])
def test_a_bad_value_reaches_only_its_neighbours(poison, row):
    coords = voxels(1)
    operands = layer(len(coords))
    operands[0][row, 1] = poison
    output = convolve("coordinate", *operands, coords)
    assert np.isfinite(output).any()
    assert_convolves(output, operands, oracles.coordinate_neighbours(coords, CUBE))


def test_a_missing_neighbour_does_not_meet_its_weight():
    features, weight, bias = layer(1, (1, 1, 2))
    weight[:, :, :, 1] = np.nan
    assert np.isfinite(convolve("indexed", features, weight, bias, [[0, -1]])).all()


def test_a_kernel_of_no_taps_gives_the_bias():
    check_coordinate(voxels(0), (3, 0, 3))


def test_inputs_may_be_strided_or_read_only():
    coords = np.asfortranarray(voxels(0))
    coords.flags.writeable = False
    check_coordinate(coords)


class TestIndexed:
    @examples
    @given(
        seeds,
        st.sampled_from([0, 1, 40]),
        st.sampled_from([0, 1, 7, 300]),
        st.integers(1, 9),
        st.sampled_from(["none", "first", "last"]),
        st.sampled_from([np.int32, np.int64]),
    )
    def test_matches_the_oracle(self, seed, rows, out_rows, taps, zero_row, dtype):
        length = rows + (zero_row != "none")
        table = np.random.default_rng(seed).integers(-rows - 1, length, (out_rows, taps), dtype)
        operands = layer(rows, (1, taps, 1))
        output = convolve("indexed", *operands, table, zero_row=zero_row)
        assert_convolves(output, operands, oracles.indexed_neighbours(table, rows, zero_row))

    def test_any_negative_entry_is_missing(self):
        operands = layer(2, (1, 1, 2))
        output = convolve("indexed", *operands, [[INT64.min, 1 - 2**32]])
        assert_convolves(output, operands, [[None, None]])

    @pytest.mark.parametrize(
        ("zero_row", "index", "rows"),
        [("none", 4, 4), ("none", 2**32, 4), ("first", 5, 5), ("last", -6, 5), ("last", 5, 5)],
    )
    def test_refuses_the_first_row_out_of_range(self, zero_row, index, rows):
        table = np.zeros((900, 27), np.int64)
        table[[300, 301, 800], 5] = index
        message = f"row 300 of neighbours has index {index}, but there are {rows} rows"
        with pytest.raises(InputError, match=message):
            convolve("indexed", *layer(4), table, zero_row=zero_row)

    def test_refuses_another_tap_count(self):
        with pytest.raises(ContractError, match="weight has 27 taps, but the indices have 26"):
            convolve("indexed", *layer(4), np.zeros((4, 26), np.int64))


class TestKeyed:
    near_the_limits = st.builds(
        lambda base, offset: oracles.wrap(base + offset),
        st.sampled_from([0, 1 << 16, 1 << 48, INT64.min]),
        st.integers(-20, 20),
    )

    @examples
    @given(
        st.lists(near_the_limits, unique=True, max_size=80),
        st.lists(near_the_limits, max_size=40),
        st.lists(near_the_limits, min_size=1, max_size=12),
    )
    def test_takes_any_keys_and_wraps_their_sums(self, keys, queries, steps):
        check_keyed(keys, queries + keys, [*steps, 0, 1, 2, 3])

    @pytest.mark.parametrize("origin", [0, -7, 33, INT64.min, INT64.max - 99])
    def test_taps_that_stray_from_close_keys(self, origin):
        keys = [origin + offset for offset in range(100) if offset % 7 != 3]
        queries = [oracles.wrap(origin + offset) for offset in range(-70, 170)]
        check_keyed(keys, queries, [-1, 0, 1, INT64.min])

    def test_takes_widely_strided_keys(self):
        strides = np.array([1 << 48, 1 << 32, 1 << 16, 1])
        keys = voxels(0, (2, 6, 6, 20)) @ strides
        check_keyed(keys, keys, (np.argwhere(np.ones(CUBE)) - 1) @ strides[1:])

    @examples
    @given(seeds, triples(1, 6), st.sampled_from(["missing", "wrap"]), st.booleans())
    def test_follows_its_grid(self, seed, grid, outside, negative_taps):
        rng, size = np.random.default_rng(seed), np.prod(grid)
        cells = voxels(seed, grid, 0.6)
        cells -= grid * rng.integers(0, 2, cells.shape)
        steps = rng.integers(-size if negative_taps else 0, size // 2 + 1, 7)
        queries = rng.integers(0, 2 * size if outside == "missing" else (size + 1) // 2, 30)
        check_keyed(cells, queries, steps, grid, outside=outside)

    def test_a_huge_grid_takes_no_memory(self):
        check_keyed([[-1, -1], [0, 0]], [0], [-1, 0], (2**31, 2**31), outside="wrap")

    @pytest.mark.parametrize(
        ("keys", "query", "grid", "attributes", "message"),
        [
            ([[5], [0], [5]], 0, [-1], {}, "row 2 repeats the key 5 of row 0"),
            ([[0, 3], [0, -1]], 0, [2, 4], {"outside": "wrap"}, "row 1 repeats the key 3 of row 0"),
            (
                [[0, 0], [0, 4]],
                0,
                [2, 4],
                {},
                r"row 1 of keys is \[0, 4\], outside the grid",
            ),
            ([[-3, 0]], 0, [2, 4], {}, r"row 0 of keys is \[-3, 0\], outside"),
            (
                [[0]],
                7,
                [8],
                {"outside": "wrap"},
                "row 1 of queries reads key 8, outside a grid",
            ),
            ([[0]], -8, [8], {"outside": "wrap"}, "row 1 of queries reads key -9"),
            ([[0]], INT64.max, [8], {"outside": "wrap"}, "row 1 of queries reads key 922"),
            ([[0, 0]], 0, [2**32, 2**31], {}, "not a shape of fewer than"),
            ([[0, 0]], 0, [-1, -1], {}, r"grid is \[-1, -1\]"),
            ([[0], [1]], 0, [-1], {"max_rows": 1}, "there are 2 rows, more than max_rows=1"),
        ],
    )
    def test_refusals(self, keys, query, grid, attributes, message):
        operands = layer(len(keys), (1, 1, 2))
        with pytest.raises(InputError, match=message):
            convolve("keyed", *operands, keys, [1, query], [-1, 1], grid, **attributes)

    def test_takes_exactly_max_rows(self):
        convolve("keyed", *layer(2, (1, 1, 1)), [[0], [1]], [0], [0], [-1], max_rows=2)


class TestCoordinate:
    @examples
    @given(
        seeds,
        triples(1, 4),
        triples(1, 3),
        st.none() | triples(-2, 4),
        st.integers(-1, 3),
        st.sampled_from([np.int32, np.int64]),
    )
    def test_matches_the_oracle(self, seed, kernel, dilation, padding, batch_column, dtype):
        coords = (voxels(seed, (3, 4, 5, 4)[batch_column < 0 :]) - 2).astype(dtype)
        attributes = {"dilation": dilation, "padding": padding, "batch_column": batch_column}
        check_coordinate(coords, kernel, **attributes)

    @pytest.mark.parametrize("rows", [0, 1])
    def test_few_rows(self, rows):
        check_coordinate(np.zeros((rows, 4), np.int64))

    def test_many_blocks(self):
        check_coordinate(voxels(0, (1, 14, 14, 30)))

    @pytest.mark.parametrize("dtype", [np.int32, np.int64])
    @pytest.mark.parametrize("far_axes", [1, 3])
    def test_the_ends_of_an_axis_do_not_meet(self, dtype, far_axes):
        coords = voxels(0, (2, 4, 4, 4), 0.7).astype(dtype)
        coords[:, -far_axes:] += np.iinfo(dtype).max - 1  # half of them wrap to the other end
        check_coordinate(coords)

    @pytest.mark.parametrize("origin", [INT64.min, INT64.max - 6])
    def test_a_cloud_at_the_limits(self, origin):
        check_coordinate(voxels(0) + origin)

    def test_the_widest_dilation(self):
        step = 2**31 - 1
        check_coordinate(voxels(0) * step, dilation=(step, step, step))

    @pytest.mark.parametrize("far", [1, 2**62])
    def test_refuses_a_repeated_voxel(self, far):
        coords = [[0, 1, 2, 3], [far] * 4, [0, 1, 2, 4], [0, 1, 2, 3]]
        with pytest.raises(InputError, match=r"row 3 repeats the voxel \[0, 1, 2, 3\] of row 0"):
            convolve("coordinate", *layer(4), coords)

    @pytest.mark.parametrize("stray", [[0, 0, 8, 0], [0, 0, 0, -2], [1, 0, 0, 0]])
    def test_refuses_a_voxel_outside_the_grid(self, stray):
        coords = [[0, -1, -1, -1], [0, 7, 7, 7], stray]
        with pytest.raises(InputError, match=r"row 2 of coords is .* outside the grid from lower="):
            convolve("coordinate", *layer(3), coords, lower=(0, -1, -1, -1), upper=(1, 8, 8, 8))

    def test_refuses_another_row_count(self):
        with pytest.raises(ContractError, match="coords has 2 rows, but features has 3"):
            convolve("coordinate", *layer(3), np.eye(2, 4, dtype=np.int64))


class TestEpilogue:
    @pytest.mark.parametrize("add_residual", ["none", "before", "after"])
    @pytest.mark.parametrize("activation", ACTIVATIONS)
    def test_matches_the_oracle(self, activation, add_residual):
        coords = voxels(0, (1, 4, 4, 4))
        operands, residual = layer(len(coords), out_channels=19), features(len(coords), 19)
        operands[0][:3] *= [[200], [-200], [np.nan]]
        sums = oracles.convolve(*operands, oracles.coordinate_neighbours(coords, CUBE))
        given = [residual] * (add_residual != "none")
        attributes = {"activation": activation, "slope": 0.25, "add_residual": add_residual}
        output = convolve("coordinate", *operands, coords, *given, **attributes)
        wanted = oracles.epilogue(sums, activation, residual, add_residual, 0.25)
        np.testing.assert_allclose(output, wanted, rtol=1e-4, atol=1e-3)

    def test_follows_the_whole_sum_of_repeated_pairs(self):
        operands, pairs = layer(3), np.array([[0, 1, 2], [4, 4, 4], [0, 0, 1]])
        wanted = oracles.epilogue(oracles.convolve_pairs(*operands, *pairs, 3), "silu")
        output = convolve("pairs", *operands, *pairs, 3, activation="silu")
        np.testing.assert_allclose(output, wanted, atol=1e-5)

    def test_refuses_a_residual_of_another_shape(self):
        coords = np.eye(4, dtype=np.int64)
        with pytest.raises(ContractError, match="residual has 1 rows, but features has 4"):
            convolve("coordinate", *layer(4), coords, features(1, 5), add_residual="before")


@pytest.mark.parametrize("form", ["coordinate", "keyed", "searched", "inverse"])
def test_a_kept_table_serves_another_layer(form):
    coords = voxels(0, (1, 4, 5, 6))
    keys, steps = coords @ [0, 100, 10, 1], np.arange(27) - 13
    indices, attributes = {
        "coordinate": ([coords], {}),
        "keyed": ([keys[:, None], keys, steps, [-1]], {}),
        "searched": ([keys, keys[:, None] + steps, np.tile(steps % 3, (len(keys), 1))], {}),
        "inverse": ([coords, coords[:9] * 2 + 1], {"stride": (2, 2, 2)}),
    }[form]
    operands = layer(len(coords))
    output, table = run("SparseConv3D", form, *operands, *indices, keep_neighbours=1, **attributes)
    assert table.dtype == np.int32
    np.testing.assert_array_equal(output, convolve(form, *operands, *indices, **attributes))
    np.testing.assert_array_equal(output, convolve("indexed", *operands, table))


class TestSubdivided:
    @staticmethod
    def children_of(parents, factor=(2, 2, 2), offsets=None, batch_column=0):
        offsets = np.argwhere(np.ones(factor)) if offsets is None else offsets
        if batch_column >= 0:
            factor = np.insert(factor, batch_column, 1)
            offsets = np.insert(offsets, batch_column, 0, axis=1)
        return (parents[:, None] * factor + offsets).reshape(-1, len(factor)).astype(parents.dtype)

    @examples
    @given(clouds(), triples(1, 3), triples(1, 3), triples(1, 2), st.booleans(), seeds)
    def test_matches_the_oracle(self, cloud, factor, kernel, dilation, reads_parents, seed):
        (parents, batch_column), rng = cloud, np.random.default_rng(seed)
        parents, offsets = parents[:20], rng.permutation(np.argwhere(np.ones(factor)))
        coords = self.children_of(parents, factor, offsets, batch_column)
        x, *weights = layer(len(parents if reads_parents else coords), kernel)
        geometry = {"batch_column": batch_column, "dilation": dilation}
        output = convolve(
            "subdivided",
            *(x, *weights, coords, residual := features(len(coords), 5)),
            **geometry,
            factor=factor,
            children=offsets.ravel().tolist(),
            reads="parents" if reads_parents else "children",
            add_residual="before",
        )
        copies = x.repeat(len(offsets) if reads_parents else 1, axis=0)
        neighbours = oracles.coordinate_neighbours(coords, kernel, **geometry)
        wanted = oracles.convolve(copies, *weights, neighbours) + residual
        np.testing.assert_allclose(output, wanted, atol=1e-4)

    @pytest.mark.parametrize("reads", ["parents", "children"])
    def test_many_blocks(self, reads):
        coords = self.children_of(parents := voxels(0, (1, 7, 7, 7)))
        x, *weights = layer(len(parents))
        wanted = kernels.run("SparseConv3D", "coordinate", x.repeat(8, 0), *weights, coords)[0]
        x = x if reads == "parents" else x.repeat(8, 0)
        np.testing.assert_allclose(
            convolve("subdivided", x, *weights, coords, reads=reads), wanted, atol=1e-4
        )

    def test_refuses_a_repeated_parent(self):
        coords = self.children_of(np.array([[0, 1, 2, 3], [0, 0, 0, 0], [0, 1, 2, 3]]))
        with pytest.raises(InputError, match=r"row 16 repeats the voxel \[0, 2, 4, 6\] of row 0"):
            convolve("subdivided", *layer(3), coords)

    @pytest.mark.parametrize(("row", "change"), [(8, 1), (11, 2), (11, -1)])
    def test_refuses_another_order(self, row, change):
        coords = self.children_of(np.eye(2, 4, dtype=np.int64))
        coords[row, 3] += change
        with pytest.raises(InputError, match=f"row {row} of coords .* is not child {row - 8} of"):
            convolve("subdivided", *layer(2), coords)

    @pytest.mark.parametrize(
        ("rows", "attributes", "message"),
        [
            (3, {}, "features has 3 rows, but coords calls for 2"),
            (2, {"reads": "children"}, "features has 2 rows, but coords calls for 16"),
            (2, {"factor": (3, 1, 1)}, "16 rows, which is not 3 for each parent"),
            (2, {"children": (0, 0, 0) * 8}, "every child of a voxel once"),
        ],
    )
    def test_refuses_what_does_not_fit(self, rows, attributes, message):
        coords = self.children_of(np.eye(2, 4, dtype=np.int64))
        with pytest.raises(ContractError, match=message):
            convolve("subdivided", *layer(rows), coords, **attributes)


class TestPairs:
    @examples
    @given(seeds, st.sampled_from([1, 40]), st.sampled_from([1, 7, 700]), st.integers(0, 2000))
    def test_every_repeat_adds(self, seed, rows, out_rows, count):
        rng, operands = np.random.default_rng(seed), layer(rows, (2, 1, 3))
        pairs = [rng.integers(-length, length, count) for length in (rows, 6, out_rows)]
        wanted = oracles.convolve_pairs(*operands, *pairs, out_rows)
        output = convolve("pairs", *operands, *pairs, out_rows)
        # A sum of many repeats rounds at the size of its terms, even where they cancel.
        np.testing.assert_allclose(output, wanted, atol=1e-4 * max(1, np.abs(wanted).max()))

    def test_no_rows(self):
        assert convolve("pairs", *layer(0), *np.zeros((3, 0), np.int64), 0).shape == (0, 5)

    @pytest.mark.parametrize(
        ("pair", "out_rows", "message"),
        [
            ((4, 0, 0), 2, "row 1 of sources has index 4, but there are 4 rows"),
            ((0, -28, 0), 2, "row 1 of taps has index -28, but there are 27 taps"),
            ((0, 0, INT64.min), 2, "row 1 of targets has index -922.*, but there are 2 rows"),
            ((0, 0, 0), -1, "an output would have -1 rows"),
            ((0, 0, 0), 2**40, "an output would have 1099511627776 rows"),
            ((0, 0, 0), 2**28, r"shape \[268435456, 5\] is too large for these inputs"),
        ],
    )
    def test_refusals(self, pair, out_rows, message):
        with pytest.raises(InputError, match=message):
            convolve("pairs", *layer(4), *([0, index] for index in pair), out_rows)


class TestStridedAndInverse:
    geometries = st.fixed_dictionaries(
        {"stride": triples(1, 4), "dilation": triples(1, 2), "padding": st.none() | triples(-1, 3)}
    )

    @staticmethod
    def check_strided(coords, kernel=CUBE, *, out_shape, **attributes):
        operands = layer(len(coords), kernel)
        output, sites, count = run(
            "SparseConv3D", "strided", *operands, coords, out_shape, **attributes
        )
        wanted, neighbours = oracles.strided_neighbours(coords, kernel, out_shape, **attributes)
        assert_integers(sites, wanted)
        assert_count(count, len(wanted))
        assert_convolves(output, operands, neighbours)

    @staticmethod
    def check_inverse(coords, fine_coords, kernel=CUBE, **attributes):
        operands = layer(len(coords), kernel)
        output = convolve("inverse", *operands, coords, fine_coords, **attributes)
        neighbours = oracles.inverse_neighbours(coords, fine_coords, kernel, **attributes)
        assert_convolves(output, operands, neighbours)

    @examples
    @given(clouds(), triples(1, 4), geometries, triples(1, 5), st.data())
    def test_strided_matches_the_oracle(self, cloud, kernel, geometry, out_shape, data):
        coords, batch_column = cloud
        order = data.draw(st.none() | st.permutations(range(coords.shape[1])))
        geometry |= {"out_shape": out_shape, "sort_order": order, "batch_column": batch_column}
        self.check_strided(coords, kernel, **geometry)

    @examples
    @given(clouds(), triples(1, 4), geometries, seeds, st.sampled_from([0, 1, 200]))
    def test_inverse_matches_the_oracle(self, cloud, kernel, geometry, seed, rows):
        coords, batch_column = cloud
        fine = np.random.default_rng(seed).integers(-4, 4, (rows, coords.shape[1]), coords.dtype)
        self.check_inverse(coords, fine, kernel, batch_column=batch_column, **geometry)

    def test_many_blocks(self):
        coords = voxels(0, (2, 30, 30, 30), 0.04)
        self.check_strided(coords, stride=(2, 2, 2), out_shape=(15, 15, 15))

    def test_voxels_far_apart(self):
        far = [[INT64.max] * 4, [INT64.min] * 4, [INT64.min, 2**31, 2**31, 2**31]]
        coords = np.concatenate([voxels(0), far])
        self.check_strided(coords, stride=(2, 2, 2), out_shape=(2**31 - 1,) * 3)
        self.check_inverse(np.unique(coords // 2, axis=0), coords, stride=(2, 2, 2))

    @pytest.mark.parametrize(
        ("coords", "message"),
        [
            ([[0, 1, 2, 3], [0, 1, 2, 3]], r"row 1 repeats the voxel \[0, 1, 2, 3\] of row 0"),
            ([[0, 1, 2, 3], [0, 1, 2, 8]], r"row 1 of (fine_)?coords is \[0, 1, 2, 8\], outside"),
        ],
    )
    def test_refusals(self, coords, message):
        attributes = {"stride": (2, 2, 2), "lower": (0, 0, 0, 0), "upper": (1, 8, 8, 8)}
        with pytest.raises(InputError, match=message):
            convolve("strided", *layer(2), coords, (4, 4, 4), **attributes)
        with pytest.raises(InputError, match=message):
            convolve("inverse", *layer(2), coords, coords, **attributes)

    def test_inverse_refuses_a_site_beyond_int64(self):
        coords = [[0, 0, 0, 0], [0, 0, 2**62, 0]]
        with pytest.raises(InputError, match=r"row 1 of coords is .* overflows"):
            convolve("inverse", *layer(2), coords, coords, stride=(4, 4, 4))


@examples
@given(seeds, st.integers(0, 40), st.sampled_from([1, 2**57]))
def test_searched_matches_the_oracle(seed, rows, spacing):
    rng, operands = np.random.default_rng(seed), layer(rows, (2, 3, 1))
    keys, queries = rng.permutation(60)[:rows] - 30, rng.integers(-30, 30, (25, 6))
    wanted = rng.integers(0, 3, queries.shape, np.int32)
    output = convolve("searched", *operands, keys * spacing, queries * spacing, wanted)
    row_of = {key: row for row, key in enumerate(keys)}
    neighbours = [[row_of.get(key) for key in taps] for taps in np.where(wanted, queries, 99)]
    assert_convolves(output, operands, neighbours)
