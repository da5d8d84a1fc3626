"""Seeded inputs for the kernels' tests."""

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from companionforge_rewrite import registry

INT64 = np.iinfo(np.int64)
FLOATS = [dtype.numpy() for dtype in registry.FLOATS]

examples = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.differing_executors],
)
seeds = st.integers(0, 2**32 - 1)
integers = st.sampled_from([np.int32, np.int64])
floats = st.sampled_from(FLOATS)


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


def voxels(seed, shape=(2, 5, 6, 7), fill=0.4):
    rng = np.random.default_rng(seed)
    return rng.permutation(np.argwhere(rng.random(shape) < fill))


@st.composite
def clouds(draw):
    """Shuffled coords round the origin, of none, one or many rows, and their batch column."""
    batch_column = draw(st.integers(-1, 3))
    coords = voxels(draw(seeds), (3, 4, 7, 5)[batch_column < 0 :], 0.7) - 2
    return coords[: draw(st.sampled_from([None, None, 0, 1]))].astype(draw(integers)), batch_column


def features(rows, channels=3, dtype=np.float32):
    return np.random.default_rng(rows).standard_normal((rows, channels)).astype(dtype)


def assert_integers(actual, wanted):
    assert (actual.dtype, len(actual)) == (np.int64, len(wanted))
    np.testing.assert_array_equal(actual, np.array(wanted, np.int64).reshape(actual.shape))


def assert_count(actual, wanted):
    np.testing.assert_array_equal(actual, np.array(wanted, np.int32), strict=True)
