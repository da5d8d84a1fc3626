import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernels.backends import run
from kernels.samples import (
    FLOATS,
    INT64,
    assert_count,
    assert_integers,
    clouds,
    examples,
    features,
    floats,
    integers,
    seeds,
    triples,
    voxels,
)

from companionforge_rewrite.errors import InputError

pytestmark = pytest.mark.usefixtures("backend")

reductions = st.sampled_from(["sum", "mean", "mean_with_self", "max"])
channels = st.sampled_from([0, 1, 3, 8, 23, 149])
OUTSIDE = {"lower": (0, 0, 0, 0), "upper": (1, 4, 4, 4)}


def assert_same_bits(actual, wanted):
    assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
    assert actual.tobytes() == wanted.tobytes()


def any_bits(rows, width, dtype):
    """Features with NaNs of every payload, which only a true copy keeps."""
    shape = rows, width * np.dtype(dtype).itemsize
    return np.random.default_rng(rows).integers(0, 256, shape, np.uint8).view(dtype)


class TestDownsample:
    @staticmethod
    def assert_pools(output, x, parents, out_rows, reduction="mean", **attributes):
        wanted = oracles.pool(x, parents, out_rows, reduction, **attributes)
        assert (output.dtype, output.shape) == (x.dtype, wanted.shape)
        half_ulp = dict(zip(FLOATS, [2**-20, 2**-11, 2**-8], strict=True))[x.dtype]
        tolerances = (0, 0) if reduction == "max" else (half_ulp, 1e-4)
        np.testing.assert_allclose(output.astype(np.float64), wanted, *tolerances)

    def assert_groups(self, outputs, x, keys, reduction="mean"):
        wanted, parents = oracles.unique(keys)
        self.assert_pools(outputs[0], x, parents, len(wanted), reduction)
        assert_integers(outputs[1], wanted)
        assert_integers(outputs[2], parents)
        assert_integers(outputs[3], np.bincount(np.array(parents, np.int64)))
        assert_count(outputs[4], len(wanted))

    @examples
    @given(seeds, st.sampled_from([1, 9, 1200]), channels, floats, integers, reductions)
    def test_indexed(self, seed, out_rows, width, dtype, index_type, reduction):
        x = features(seed % 700, width, dtype)
        parents = np.random.default_rng(seed).integers(-out_rows, out_rows, len(x), index_type)
        attributes = {"reduction": reduction, "empty": -np.inf}
        (output,) = run("SparseDownsample", "indexed", x, parents, out_rows, **attributes)
        self.assert_pools(output, x, parents, out_rows, **attributes)

    @examples
    @given(
        seeds,
        st.sampled_from([0, 1, 2, 900]),
        st.integers(0, 3),
        st.sampled_from([2, 20, 31, 54, 62, 63]),
    )
    def test_keys_of_any_value_sort_as_signed(self, seed, rows, digits, bits):
        rng, x = np.random.default_rng(seed), features(rows)
        values = [-(2**bits), 2**bits - 1, -1, 0, 1, *rng.integers(-(2**bits), 2**bits, 20)]
        keys = rng.choice(np.array(values, np.int32 if bits < 32 else np.int64), (rows, digits))
        outputs = run("SparseDownsample", "keyed", x, keys)
        self.assert_groups(outputs, x, list(map(tuple, keys.tolist())))

    @examples
    @given(clouds(), triples(1, 4), reductions)
    def test_coordinate(self, cloud, factor, reduction):
        coords, batch_column = cloud
        x, geometry = features(len(coords)), {"factor": factor, "batch_column": batch_column}
        outputs = run("SparseDownsample", "coordinate", x, coords, reduction=reduction, **geometry)
        self.assert_groups(outputs, x, oracles.coarse_voxels(coords, **geometry), reduction)

    @pytest.mark.parametrize("reduction", ["sum", "max"])
    @pytest.mark.parametrize("row", range(3))
    def test_a_nan_reaches_its_group_alone(self, reduction, row):
        x, parents = features(4), [0, 0, 0, 1]
        x[row, 1] = np.nan
        (output,) = run("SparseDownsample", "indexed", x, parents, 2, reduction=reduction)
        self.assert_pools(output, x, parents, 2, reduction)

    @pytest.mark.parametrize(
        ("parent", "out_rows", "message"),
        [
            (3, 3, "row 1 of parents has index 3, but there are 3 rows"),
            (-4, 3, "row 1 of parents has index -4"),
            (0, 0, "row 0 of parents has index 0, but there are 0 rows"),
            (0, -1, "an output would have -1 rows"),
            (0, 2**29 - 1, "too large for these inputs"),
        ],
    )
    def test_refusals(self, parent, out_rows, message):
        with pytest.raises(InputError, match=message):
            run("SparseDownsample", "indexed", features(2), [0, parent], out_rows)

    def test_refuses_endless_rows_of_nothing(self):
        x, keys = np.empty((2**40, 0), np.float32), np.empty((2**40, 0), np.int64)
        with pytest.raises(InputError, match="there are 1099511627776 rows, and the kernels take"):
            run("SparseDownsample", "keyed", x, keys)


class TestUpsample:
    @examples
    @given(seeds, st.sampled_from([0, 1, 5000]), channels, floats, integers)
    def test_indexed(self, seed, out_rows, width, dtype, index_type):
        x = any_bits(1 + seed % 50, width, dtype)
        parents = np.random.default_rng(seed).integers(-len(x), len(x), out_rows, index_type)
        assert_same_bits(*run("SparseUpsample", "indexed", x, parents), x[parents])

    @staticmethod
    def check_coordinate(coords, fine, orphans="zero", **geometry):
        x, row_of = features(len(coords)), {tuple(v): row for row, v in enumerate(coords.tolist())}
        stand_in = {"zero": len(x), "first": 0, "last": len(x) - 1}[orphans]
        parents = [row_of.get(voxel, stand_in) for voxel in oracles.coarse_voxels(fine, **geometry)]
        (output,) = run(
            "SparseUpsample", "coordinate", x, coords, fine, orphans=orphans, **geometry
        )
        assert_same_bits(output, np.pad(x, [(0, 1), (0, 0)])[parents])

    @examples
    @given(clouds(), triples(1, 3), st.sampled_from(["zero", "first", "last"]), seeds)
    def test_coordinate(self, cloud, factor, orphans, seed):
        coords, batch_column = cloud
        shape = seed % 3 * 600, coords.shape[1]
        fine = np.random.default_rng(seed).integers(-4, 5, shape, coords.dtype)
        orphans = orphans if len(coords) else "zero"
        self.check_coordinate(coords, fine, orphans, factor=factor, batch_column=batch_column)

    def test_voxels_far_apart(self):
        fine = np.concatenate([voxels(0), [[INT64.max] * 4, [INT64.min] * 4]])
        self.check_coordinate(np.unique(oracles.coarse_voxels(fine), axis=0)[1:], fine)

    @pytest.mark.parametrize("parent", [2, -3, 2**32])
    def test_refuses_a_parent_out_of_range(self, parent):
        with pytest.raises(InputError, match=f"row 1 of parents has index {parent}, but there"):
            run("SparseUpsample", "indexed", features(2), [0, parent])

    @pytest.mark.parametrize(
        ("zs", "fine_z", "attributes", "message"),
        [
            ([1, 1], 0, {}, r"row 1 repeats the voxel \[0, 0, 0, 1\] of row 0"),
            ([1, 4], 0, OUTSIDE, r"row 1 of coords is \[0, 0, 0, 4\], outside the grid"),
            ([1], 8, OUTSIDE, r"row 0 of the parents of fine_coords is \[0, 0, 0, 4\], outside"),
            ([], 0, {"orphans": "last"}, "row 0 of fine_coords has no parent, and there is no"),
        ],
    )
    def test_refusals(self, zs, fine_z, attributes, message):
        coords = np.outer(zs, [0, 0, 0, 1]).astype(np.int64)
        inputs = features(len(zs)), coords, [[0, 0, 0, fine_z]]
        with pytest.raises(InputError, match=message):
            run("SparseUpsample", "coordinate", *inputs, **attributes)


class TestSubdivide:
    @staticmethod
    def check(x, coords, *keep, **attributes):
        form = "masked" if keep else "coordinate"
        outputs = run("SparseSubdivide", form, x, coords, *keep, **attributes)
        parents, children = oracles.subdivide(coords, *keep, **attributes)
        assert_same_bits(outputs[0], x[parents])
        assert_integers(outputs[1], children)
        if keep:
            assert_count(outputs[2], len(parents))

    @examples
    @given(
        clouds(),
        triples(1, 3),
        st.lists(triples(-2, 2), max_size=9),
        channels,
        floats,
        st.sampled_from([0, 0.3, 1]),
    )
    def test_matches_the_oracle(self, cloud, factor, children, width, dtype, share):
        coords, batch_column = cloud
        x = any_bits(len(coords), width, dtype)
        attributes = {"factor": factor, "batch_column": batch_column}
        attributes["children"] = sum(children, ()) or None
        kept = np.random.default_rng(0).random((len(x), len(children) or np.prod(factor))) < share
        self.check(x, coords, **attributes)
        self.check(x, coords, -3 * kept.astype(coords.dtype), **attributes)

    @pytest.mark.parametrize("dtype", [np.int32, np.int64])
    def test_positions_wrap_as_int64(self, dtype):
        limits = np.iinfo(dtype)
        self.check(features(2), np.array([[limits.max] * 4, [limits.min] * 4], dtype))

    @pytest.mark.parametrize(
        ("rows", "factor", "message"),
        [(1, 2**31 - 1, "gives a voxel more than"), (2**14, 32, "would have 536870912 rows")],
    )
    def test_refuses_too_many_children(self, rows, factor, message):
        inputs = features(rows), np.zeros((rows, 4), np.int64)
        with pytest.raises(InputError, match=message):
            run("SparseSubdivide", "coordinate", *inputs, factor=[factor] * 3)


@examples
@given(clouds(), triples(1, 3), triples(1, 3), triples(0, 2), st.sampled_from(["mean", "max"]))
def test_strided_pooling(cloud, kernel, stride, padding, reduction):
    coords, batch_column = cloud
    x = features(len(coords))
    geometry = {"batch_column": batch_column, "stride": stride, "padding": padding}
    sites, neighbours = oracles.strided_neighbours(coords, kernel, (2, 3, 2), **geometry)
    output, out_coords, parents, counts, count = run(
        "SparseDownsample",
        "strided",
        x,
        coords,
        (2, 3, 2),
        kernel=kernel,
        reduction=reduction,
        **geometry,
    )
    groups = [[row for row in rows if row is not None] for rows in neighbours]
    wanted = [getattr(np, reduction)(x[rows], axis=0) for rows in groups]
    np.testing.assert_allclose(output, np.reshape(wanted, (-1, 3)), atol=1e-6)
    last = {row: site for site, rows in enumerate(groups) for row in rows}
    assert_integers(parents, [last.get(row, -1) for row in range(len(coords))])
    assert_integers(out_coords, sites)
    assert_integers(counts, list(map(len, groups)))
    assert_count(count, len(sites))
