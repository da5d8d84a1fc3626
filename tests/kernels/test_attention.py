import numpy as np
import onnx_ir as ir
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernels.backends import run
from kernels.samples import examples

from companionforge_rewrite.errors import ContractError, InputError

pytestmark = pytest.mark.usefixtures("backend")


def layer(rows, heads=2, head_channels=8, value_channels=5, dtype=np.float32):
    rng = np.random.default_rng(rows)
    widths = head_channels, head_channels, value_channels
    return [rng.standard_normal((rows, heads, width)).astype(dtype) for width in widths]


def shuffled_groups(sizes):
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))[:, None]


def attend(form, *inputs, **attributes):
    (output,) = run("SparseWindowAttention", form, *inputs, **attributes)
    return output


def check_keyed(operands, groups, scale=None, rtol=0.0, atol=1e-5, **attributes):
    output = attend("keyed", *operands, groups, scale=scale, **attributes)
    with np.errstate(invalid="ignore"):
        wanted = oracles.attend(*operands, groups.tolist(), scale)
    assert (output.dtype, output.shape) == (operands[0].dtype, wanted.shape)
    np.testing.assert_allclose(output.astype(np.float64), wanted, rtol, atol)
    return output


@examples
@given(
    st.lists(st.integers(1, 20) | st.sampled_from([96, 97, 192, 193, 400]), max_size=6),
    st.integers(1, 3),
    st.integers(1, 70),
    st.integers(1, 70),
)
def test_any_window_and_head_size(sizes, heads, head_channels, value_channels):
    operands = layer(sum(sizes), heads, head_channels, value_channels)
    check_keyed(operands, shuffled_groups(np.array(sizes, np.int64)))


@pytest.mark.parametrize("sizes", [[1], [1, 2, 3] * 700, [2000]], ids=["row", "tiny", "long"])
def test_extreme_windows(sizes, backend):
    if backend == "triton":  # whose interpreter is slow, and whose blocks are short
        sizes = [min(size, 300) for size in sizes[:60]]
    check_keyed(layer(sum(sizes)), shuffled_groups(sizes))


@pytest.mark.parametrize("shape", [(0, 8, 5), (2, 0, 5), (2, 8, 0)])
def test_empty_axes(shape):
    check_keyed(layer(9, *shape), shuffled_groups([4, 5]), scale=1.0, mask_value=-1e4)


@pytest.mark.parametrize("scale", [0.0, -0.5, 30.0])
def test_scale(scale):
    check_keyed(layer(330), shuffled_groups([300, 30]), scale, atol=2e-4)


@pytest.mark.parametrize(("dtype", "half_ulp"), [("FLOAT16", 2**-11), ("BFLOAT16", 2**-8)])
def test_halves_are_rounded_once(dtype, half_ulp, backend):
    operands = layer(250, dtype=ir.DataType[dtype].numpy())
    # Tensor cores take the softmax's weights as halves too.
    atol = half_ulp if backend == "triton" else 1e-5
    check_keyed(operands, shuffled_groups([200, 50]), rtol=half_ulp, atol=atol)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("digits", [0, 1, 3])
def test_groups_of_any_value(dtype, digits):
    values = np.array([np.iinfo(dtype).min, -1, 0, np.iinfo(dtype).max], dtype)
    check_keyed(layer(200), np.random.default_rng(0).choice(values, (200, digits)))


@examples
@given(
    st.tuples(*[st.integers(0, 4)] * 3),
    st.tuples(*[st.integers(-5, 5)] * 3),
    st.integers(-1, 3),
    st.sampled_from([np.int32, np.int64]),
    st.booleans(),
)
def test_windows_from_coords(window, shift, batch_column, dtype, at_the_limits):
    coords = np.random.default_rng(0).integers(-3, 3, (150, 3 + (batch_column >= 0)), dtype)
    coords += np.iinfo(dtype).max if at_the_limits else 0
    operands, before = layer(len(coords)), coords.copy()
    attributes = {"window": window, "shift": shift, "batch_column": batch_column}
    wanted = oracles.attend(*operands, oracles.windows(coords, **attributes))
    output = attend("coordinate", *operands, coords, **attributes)
    np.testing.assert_allclose(output, wanted, atol=1e-5)
    np.testing.assert_array_equal(coords, before)


@pytest.mark.parametrize("mask_value", [None, -1e4])
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("operand", range(3), ids=["query", "key", "value"])
def test_a_bad_value_stays_in_its_window(operand, poison, mask_value):
    groups = np.repeat(range(4), [11, 3, 120, 9])[:, None]
    operands = layer(len(groups))
    operands[operand][[0, 14], 0, 1] = poison
    output = check_keyed(operands, groups, mask_value=mask_value)
    assert np.isfinite(output[groups[:, 0] % 2 == 1]).all()


def test_refuses_another_row_count():
    with pytest.raises(ContractError, match="groups has 3 rows, but query has 4"):
        attend("keyed", *layer(4), np.zeros((3, 1), np.int64))


class TestFiniteMask:
    groups = np.array([[0], [0], [1]])

    def scores(self, own, foreign):
        """Row 1 gives these scores in head 1. All others are zero."""
        query, key, value = layer(3, 2, 2)
        query[:], key[:] = 0, 0
        query[1, 1, 0], key[:, 1, 0] = 1, (own, own, foreign)
        return query, key, value

    @pytest.mark.parametrize(
        ("mask_mode", "own", "foreign"),
        [("add", 0, 90), ("add", -95, 0), ("add", 1e3, 2e3), ("fill", -90, -1e3)],
    )
    def test_refuses_scores_that_let_another_window_in(self, mask_mode, own, foreign):
        attributes = {"scale": 1, "mask_value": -100, "mask_mode": mask_mode}
        with pytest.raises(InputError, match="scores of row 1, head 1, overcome mask_value=-100"):
            attend("keyed", *self.scores(own, foreign), self.groups, **attributes)

    @pytest.mark.parametrize(
        ("mask_mode", "own", "foreign"),
        [("add", 0, 80), ("add", 0, -1e6), ("add", -1e3, -1e3), ("fill", -80, 1e6)],
    )
    def test_takes_large_scores_that_do_not(self, mask_mode, own, foreign):
        check_keyed(self.scores(own, foreign), self.groups, 1, mask_value=-100, mask_mode=mask_mode)

    @pytest.mark.parametrize("mask_mode", ["add", "fill"])
    def test_a_single_window_never_fails(self, mask_mode):
        check_keyed(self.scores(-1e6, -1e6), 0 * self.groups, 1, mask_value=-1, mask_mode=mask_mode)

    @examples
    @given(st.floats(-12, 12), st.floats(-60, -10), st.sampled_from(["add", "fill"]))
    def test_refuses_by_the_weight_that_the_original_leaks(self, scale, mask_value, mask_mode):
        operands, groups = layer(40), shuffled_groups([1, 9, 30])
        scores = scale * np.einsum("ihc,jhc->hij", *operands[:2], dtype=np.float64)
        foreign = groups != groups.T
        masked = mask_value + (scores if mask_mode == "add" else 0)
        leak = (oracles.softmax(np.where(foreign, masked, scores)) * foreign).sum(axis=2).max()
        attributes = {"scale": scale, "mask_value": mask_value, "mask_mode": mask_mode}
        try:
            attend("keyed", *operands, groups, **attributes)
        except InputError:
            assert leak > 0.99e-6
        else:
            assert leak < 1.01e-6


def test_a_slot_is_no_part_of_the_window():
    operands, groups = layer(4), np.array([[7, 0], [3, 0], [7, 1], [3, 5]])
    output = attend("keyed", *operands, groups, last_digit="slot")
    np.testing.assert_allclose(output, oracles.attend(*operands, groups[:, :1].tolist()), atol=1e-5)


def test_refuses_an_overfull_window():
    with pytest.raises(InputError, match="window of row 1 has 3 rows, more than max_window=2"):
        attend("keyed", *layer(4), [[7], [3], [3], [3]], max_window=2)


def test_refuses_two_rows_in_one_slot():
    with pytest.raises(InputError, match=r"row 2 repeats the window and slot \[7, 1\] of row 0"):
        attend("keyed", *layer(3), [[7, 1], [3, 1], [7, 1]], last_digit="slot")


def test_kept_windows_serve_another_layer():
    operands, groups = layer(5), [[7], [3], [7], [9], [3]]
    output, windows = run("SparseWindowAttention", "keyed", *operands, groups, keep_windows=1)
    assert windows.tolist() == [0, 1, 0, 3, 1]
    np.testing.assert_array_equal(attend("indexed", *operands, windows), output)
    np.testing.assert_array_equal(attend("indexed", *operands, [-1, 2, 4, 0, -3]), output)
    with pytest.raises(InputError, match="row 3 of windows has index 5, but there are 5 rows"):
        attend("indexed", *operands, [0, 0, 0, 5, 0])
