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


def coordinate_neighbours(coords, kernel, batch_column=0, dilation=(1, 1, 1), padding=None):
    if padding is None:
        padding = [k // 2 * d for k, d in zip(kernel, dilation, strict=True)]
    voxels = _voxels(coords, batch_column)
    row_of = {voxel: row for row, voxel in enumerate(voxels)}

    def moved(position, tap):
        return tuple(position[a] + tap[a] * dilation[a] - padding[a] for a in range(3))

    taps = list(itertools.product(*map(range, kernel)))
    return [[row_of.get((item, moved(at, tap))) for tap in taps] for item, at in voxels]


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
        scale = query.shape[2] ** -0.5
    members = {}
    for row, label in enumerate(labels):
        members.setdefault(tuple(label), []).append(row)
    output = np.empty(value.shape)
    for rows, head in itertools.product(members.values(), range(query.shape[1])):
        scores = scale * query[rows, head] @ key[rows, head].T
        output[rows, head] = softmax(scores) @ value[rows, head]
    return output
