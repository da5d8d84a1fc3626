"""The axes of the inputs whose length may change, and their names."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from companionforge_rewrite.errors import ExportError
from companionforge_rewrite.pytorch.signature import Tensors

Axes = Mapping[str, Mapping[int, str]]
Axis = tuple[str, int]  # of an input
Attempt = Callable[[Tensors], Tensors | None]  # the module's results, unless it fails

_MOST_TRIALS = 24  # for one axis, each a run of the module


def voxel_axes(examples: Sequence[Tensors], attempt: Attempt) -> Axes:
    """The rows of each coords, and any axis of that length. Those that must agree share a name."""
    inputs = examples[0]
    tensors = [tensor for tensor in inputs.values() if tensor.ndim]
    coords = list(filter(_is_coords, tensors))
    counts = {len(x) for x in coords or tensors[:1]}
    alike: dict[tuple[int, ...], list[Axis]] = defaultdict(list)
    for name, tensor in inputs.items():
        if found := [axis for axis, size in enumerate(tensor.shape) if size in counts]:
            lengths = (size for each in examples for size in each[name].shape[found[0] :][:1])
            alike[tuple(lengths)].append((name, found[0]))
    tied = (_tied(axes, inputs, attempt) for axes in alike.values())
    groups = [group for each in tied for group in _with_features(each, inputs, attempt)]
    return {
        name: {axis: f"voxels_{number + 1}" if number else "voxels"}
        for number, group in enumerate(groups)
        for name, axis in group
    }


def _is_coords(x: torch.Tensor) -> bool:
    return x.shape[1:] in ((3,), (4,)) and not x.is_floating_point()


def _with_features(groups: list[list[Axis]], inputs: Tensors, attempt: Attempt) -> list[list[Axis]]:
    """Coords and features may pass through a module side by side, as in a subdivision.

    If they come out so, then lone coords pair in order with the sets of features that have none.
    """
    coords = [group for group in groups if all(_is_coords(inputs[name]) for name, _ in group)]
    features = [group for group in groups if not any(_is_coords(inputs[name]) for name, _ in group)]
    if len(coords) != len(features) or not _has_a_pair(attempt(inputs) or {}):
        return groups
    pairs = [first + second for first, second in zip(features, coords, strict=True)]
    return [group for group in groups if group not in coords + features] + pairs


def _has_a_pair(results: Tensors) -> bool:
    counts = {x.shape[:1] for x in results.values() if _is_coords(x)}
    return any(x.shape[:1] in counts and not _is_coords(x) for x in results.values())


def _tied(axes: list[Axis], inputs: Tensors, attempt: Attempt) -> list[list[Axis]]:
    """Lengths may be equal by chance. An axis is tied to those without which it cannot shrink."""
    groups = {axis: {axis} for axis in axes}
    for axis in axes:
        if len(groups[axis]) > 1 or len(axes) == 1:
            continue
        others = sorted(set(axes) - {axis}, key=lambda x: abs(axes.index(x) - axes.index(axis)))
        trials = (c for size in range(len(axes)) for c in itertools.combinations(others, size))
        for company in (*itertools.islice(trials, _MOST_TRIALS), others):
            if attempt(with_fewer_rows(inputs, (axis, *company))):
                group = set().union(*(groups[member] for member in (axis, *company)))
                groups |= dict.fromkeys(group, group)
                break
    ordered = (tuple(axis for axis in axes if axis in groups[first]) for first in axes)
    return [list(group) for group in dict.fromkeys(ordered)]


def by_name(axes: Axes) -> dict[str, list[Axis]]:
    groups = defaultdict(list)
    for name, own in axes.items():
        for axis, label in own.items():
            groups[label].append((name, axis))
    return groups


def check_axes(inputs: Tensors, axes: Axes) -> None:
    for name, own in axes.items():
        if name not in inputs:
            raise ExportError(f"dynamic_axes names {name!r}, but the inputs are {list(inputs)}")
        if not isinstance(own, Mapping):
            raise ExportError(f"dynamic_axes must name each axis of {name}, as in {{0: 'voxels'}}")
        for axis in own:
            if axis not in range(inputs[name].ndim):
                raise ExportError(f"dynamic_axes gives {name} an axis {axis}, which it lacks")
            if (size := inputs[name].shape[axis]) < 2:
                raise ExportError(f"axis {axis} of {name} has length {size}: give 2 or more rows")
    for label, group in by_name(axes).items():
        if len(lengths := sorted({inputs[name].shape[axis] for name, axis in group})) > 1:
            raise ExportError(f"dynamic_axes gives the name {label!r} to axes of lengths {lengths}")


def with_fewer_rows(inputs: Tensors, axes: Iterable[Axis], thirds: int = 2) -> Tensors:
    """The same inputs, with only their first thirds along these axes."""
    fewer = dict(inputs)
    for name, axis in axes:
        fewer[name] = fewer[name].narrow(axis, 0, inputs[name].shape[axis] * thirds // 3)
    return fewer
