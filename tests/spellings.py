"""The parts of sparse layers, written with standard ops."""

import itertools

import numpy as np
from building import FLOAT, INT32, INT64, Graph

GRID = (2, 6, 6, 6)


def start(coords_dtype=INT32, rows=("n", "n"), columns=4, channels=4, opset=21):
    g = Graph(opset)
    feats = g.input("feats", FLOAT, [rows[0], channels])
    return g, feats, g.input("coords", coords_dtype, [rows[1], columns])


def offsets(kernel=(3, 3, 3), dilation=1, batch_column=0):
    spans = [range(-(size // 2), size - size // 2) for size in kernel]
    steps = np.array(list(itertools.product(*spans))) * dilation
    return steps if batch_column is None else np.insert(steps, batch_column, 0, axis=1)


def strides_of(grid):
    return np.cumprod([1, *grid[:0:-1]])[::-1].copy()


def linear_key(g, coords, grid):
    return g.ReduceSum(g.Mul(coords, strides_of(grid)), [-1], keepdims=0)


def row_grid(g, keys, size, fill=-1):
    return g.ScatterElements(g.Expand(fill, [int(size)]), keys, g.Range(0, g.rows(keys), 1))


def every(g, mask):
    return g.Cast(g.ReduceMin(g.Cast(mask, to=INT64), [-1], keepdims=0), to=9)


def lookup(g, coords, wanted, grid=GRID, lower=0, upper=None):
    """The row of each wanted voxel or -1, through a bounds-checked dense grid."""
    table = row_grid(g, linear_key(g, coords, grid), np.prod(grid))
    inside = every(g, g.And(g.GreaterOrEqual(wanted, lower), g.Less(wanted, upper or grid)))
    return g.Where(inside, g.Gather(table, g.Where(inside, linear_key(g, wanted, grid), 0)), -1)


def checked_table(g, coords, steps=None, **bounds):
    coords = g.Cast(coords, to=INT64)
    wanted = g.Add(g.Unsqueeze(coords, [1]), offsets() if steps is None else steps)
    return lookup(g, coords, wanted, **bounds)


def padded_table(g, coords, grid=(2, 8, 8, 8), dtype=INT64):
    """The same with no checks, through a grid with a margin."""
    strides = strides_of(grid).astype(dtype.numpy())
    shifted = g.Add(g.Cast(coords, to=dtype), np.array([0, 1, 1, 1], dtype.numpy()))
    keys = g.ReduceSum(g.Mul(shifted, strides), [1], keepdims=0)
    wanted = g.Add(g.Unsqueeze(keys, [1]), (offsets() @ strides).astype(dtype.numpy()))
    return g.Gather(row_grid(g, keys, np.prod(grid)), wanted)


def masked_rows(g, feats, table):
    present = g.Unsqueeze(g.Cast(g.GreaterOrEqual(table, 0), to=FLOAT), [-1])
    return g.Mul(g.Gather(feats, g.Max(table, 0)), present)


def one_product(g, rows, taps=27, channels=4, out=5):
    return g.Gemm(g.Flatten(rows), g.weight(out, taps * channels), g.weight(out), transB=1)


def conv_model():
    g, feats, coords = start()
    return g.model(one_product(g, masked_rows(g, feats, checked_table(g, coords))))


def floor_div(g, x, divisor):
    negative = g.And(g.Less(x, 0), g.Cast(g.Mod(x, divisor), to=9))
    return g.Sub(g.Div(x, divisor), g.Cast(negative, to=INT64))


def same(g, keys):
    return g.Equal(g.Unsqueeze(keys, [1]), g.Unsqueeze(keys, [0]))


def same_window(g, coords, window=(1, 3, 3, 3), shift=(0, 0, 0, 0)):
    return every(g, same(g, floor_div(g, g.Add(g.Cast(coords, to=INT64), shift), window)))


def heads_of(g, feats, heads=2, channels=4):
    """Query, key and value as [heads, rows, 3]."""
    packed = g.Reshape(g.MatMul(feats, g.weight(channels, 9 * heads)), [-1, 3, heads, 3])
    return [g.Gather(g.Transpose(packed, perm=[1, 2, 0, 3]), part) for part in range(3)]


def attend(g, feats, mask_scores):
    q, k, v = heads_of(g, feats)
    scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1])), 0.7)
    return g.MatMul(g.Softmax(mask_scores(scores)), v)
