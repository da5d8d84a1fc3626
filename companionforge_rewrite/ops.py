"""Typed factories for the registered ops, on `ir.Value`s.

Each returns the output of a new node that is in no graph yet. An array stands for a constant, and
becomes a Constant node; `nodes_of(output)` lists what to add to a graph. The index inputs that you
give select the form, and docs/ops.md defines each argument. A bad attribute, dtype or shape raises
`ContractError` at the call.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from companionforge_rewrite import registry
from companionforge_rewrite.errors import ContractError
from companionforge_rewrite.graphs import ancestors

__all__ = [
    "Downsampled",
    "Patches",
    "Resampled",
    "Topology",
    "case_table_mesh",
    "dual_grid_mesh",
    "dual_marching_mesh",
    "nodes_of",
    "segment_reduce",
    "sparse_conv3d",
    "sparse_downsample",
    "sparse_subdivide",
    "sparse_upsample",
    "sparse_window_attention",
    "strided_conv3d",
    "strided_pool",
]

Tensor = ir.Value | ir.TensorProtocol | npt.ArrayLike
Reduction = Literal["sum", "mean", "mean_with_self", "max"]
Activation = Literal["none", "relu", "leaky_relu", "sigmoid", "silu"]
Repeats = Literal["error", "first", "last", "equal", "sum"]
Ints = Sequence[int]


class Resampled(NamedTuple):
    """New rows, and their voxels as int64."""

    features: ir.Value
    coords: ir.Value


class Downsampled(NamedTuple):
    features: ir.Value
    keys: ir.Value  # or coords, as int64
    parents: ir.Value
    counts: ir.Value


class Topology(NamedTuple):
    """Faces, and the voxel and edge that made each quad or each vertex."""

    faces: ir.Value
    voxels: ir.Value
    edges: ir.Value


class Patches(NamedTuple):
    """Quads, and for each vertex a description of its patch and the corners of its cell."""

    quads: ir.Value
    patches: ir.Value
    corners: ir.Value


def sparse_conv3d(
    features: ir.Value,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    neighbours: Tensor | None = None,
    zero_row: Literal["none", "first", "last"] | None = None,
    sources: Tensor | None = None,
    taps: Tensor | None = None,
    targets: Tensor | None = None,
    out_rows: Tensor | None = None,
    keys: Tensor | None = None,
    queries: Tensor | None = None,
    steps: Tensor | None = None,
    grid: Tensor | None = None,
    outside: Literal["missing", "wrap"] | None = None,
    max_rows: int | None = None,
    wanted: Tensor | None = None,
    coords: Tensor | None = None,
    fine_coords: Tensor | None = None,
    batch_column: int | None = None,
    stride: Ints | None = None,
    dilation: Ints | None = None,
    padding: Ints | None = None,
    lower: Ints | None = None,
    upper: Ints | None = None,
    least: Ints | None = None,
    key_digits: Ints | None = None,
    checked_columns: Ints | None = None,
    clamp_queries: int | None = None,
    reads: Literal["parents", "children"] | None = None,
    factor: Ints | None = None,
    children: Ints | None = None,
    repeats: Repeats | None = None,
    own_taps: Ints | None = None,
    activation: Activation | None = None,
    slope: float | None = None,
    residual: Tensor | None = None,
    add_residual: Literal["none", "before", "after"] | None = None,
    name: str | None = None,
) -> ir.Value:
    """Convolve `features [rows, in]` with `weight [out, k0, k1, k2, in]`. `bias` defaults to zeros.

    Give the neighbours in one of these ways:

    - `neighbours`, a table, with `zero_row`;
    - `sources`, `taps`, `targets` and `out_rows`, lists of pairs;
    - `keys`, `queries` and `steps`, with `grid`, `outside` and `max_rows`;
    - `keys`, a query for each tap and `wanted`, with `max_rows`;
    - `coords`, with `batch_column`, `dilation`, `padding`, `lower` and `upper`, and with `least`
      and the attributes that go with it for voxels below the grid;
    - those and `fine_coords` and `stride`, for an inverse convolution;
    - those and `reads`, with `factor` and `children`, after a subdivision.

    `repeats` and `own_taps` say what keys or coords give where they are repeated.
    A `residual` is added before the `activation`, unless `add_residual` says otherwise.
    """
    if residual is not None:
        add_residual = add_residual or "before"
    return _build("SparseConv3D", _with_bias(locals()), "subdivided" if reads else "")[0]


def strided_conv3d(
    features: ir.Value,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    coords: Tensor,
    stride: Ints,
    out_shape: Tensor,
    batch_column: int | None = None,
    dilation: Ints | None = None,
    padding: Ints | None = None,
    sort_order: Ints | None = None,
    batch_limits: Ints | None = None,
    lower: Ints | None = None,
    upper: Ints | None = None,
    least: Ints | None = None,
    key_digits: Ints | None = None,
    checked_columns: Ints | None = None,
    clamp_queries: int | None = None,
    repeats: Repeats | None = None,
    activation: Activation | None = None,
    slope: float | None = None,
    name: str | None = None,
) -> Resampled:
    """The form of SparseConv3D that makes new voxels."""
    return Resampled(*_build("SparseConv3D", _with_bias(locals()), "strided")[:2])


def sparse_window_attention(
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    *,
    windows: Tensor | None = None,
    groups: Tensor | None = None,
    last_digit: Literal["window", "slot"] | None = None,
    max_window: int | None = None,
    repeats: Repeats | None = None,
    coords: Tensor | None = None,
    batch_column: int | None = None,
    window: Ints | None = None,
    shift: Ints | None = None,
    scale: float | None = None,
    mask_value: float | None = None,
    mask_mode: Literal["add", "fill"] | None = None,
    name: str | None = None,
) -> ir.Value:
    """Attend within windows. `query`, `key` and `value` are `[rows, heads, channels]`.

    Give `groups [rows, digits]`, whose equal rows share a window; `coords` and `window`; or
    `windows [rows]`, in which a row stands for each.
    """
    return _build("SparseWindowAttention", locals())[0]


def sparse_downsample(
    features: ir.Value,
    *,
    keys: Tensor | None = None,
    coords: Tensor | None = None,
    batch_column: int | None = None,
    factor: Ints | None = None,
    reduction: Reduction | None = None,
    name: str | None = None,
) -> Downsampled:
    """Reduce the rows that have equal `keys`, or whose `coords` lie in one coarse voxel."""
    return Downsampled(*_build("SparseDownsample", locals())[:4])


def strided_pool(
    features: ir.Value,
    *,
    coords: Tensor,
    kernel: Ints,
    stride: Ints,
    out_shape: Tensor,
    reduction: Reduction | None = None,
    batch_column: int | None = None,
    dilation: Ints | None = None,
    padding: Ints | None = None,
    sort_order: Ints | None = None,
    batch_limits: Ints | None = None,
    lower: Ints | None = None,
    upper: Ints | None = None,
    name: str | None = None,
) -> Resampled:
    """The form of SparseDownsample that has the sites of a strided convolution."""
    return Resampled(*_build("SparseDownsample", locals(), "strided")[:2])


def segment_reduce(
    features: ir.Value,
    parents: Tensor,
    out_rows: Tensor,
    *,
    reduction: Reduction | None = None,
    empty: float | None = None,
    name: str | None = None,
) -> ir.Value:
    """The form of SparseDownsample that is given each row's group."""
    return _build("SparseDownsample", locals())[0]


def sparse_upsample(
    features: ir.Value,
    *,
    parents: Tensor | None = None,
    coords: Tensor | None = None,
    fine_coords: Tensor | None = None,
    batch_column: int | None = None,
    factor: Ints | None = None,
    orphans: Literal["zero", "first", "last"] | None = None,
    lower: Ints | None = None,
    upper: Ints | None = None,
    least: Ints | None = None,
    key_digits: Ints | None = None,
    checked_columns: Ints | None = None,
    clamp_queries: int | None = None,
    repeats: Repeats | None = None,
    name: str | None = None,
) -> ir.Value:
    """Copy rows to their children, by `parents` or by looking up `fine_coords` in `coords`."""
    return _build("SparseUpsample", locals())[0]


def sparse_subdivide(
    features: ir.Value,
    coords: Tensor,
    keep: Tensor | None = None,
    *,
    batch_column: int | None = None,
    factor: Ints | None = None,
    children: Ints | None = None,
    name: str | None = None,
) -> Resampled:
    """Split each voxel into children: all, or those that `keep [rows, children]` marks."""
    return Resampled(*_build("SparseSubdivide", locals())[:2])


def dual_grid_mesh(
    flags: ir.Value,
    *,
    neighbours: Tensor | None = None,
    keys: Tensor | None = None,
    queries: Tensor | None = None,
    steps: Tensor | None = None,
    grid: Tensor | None = None,
    outside: Literal["missing", "wrap"] | None = None,
    max_rows: int | None = None,
    coords: Tensor | None = None,
    rings: Ints | None = None,
    batch_column: int | None = None,
    lower: Ints | None = None,
    upper: Ints | None = None,
    least: Ints | None = None,
    key_digits: Ints | None = None,
    checked_columns: Ints | None = None,
    clamp_queries: int | None = None,
    repeats: Repeats | None = None,
    own_taps: Ints | None = None,
    splits: Ints | None = None,
    split_count: int | None = None,
    order: Literal["voxel", "edge"] | None = None,
    name: str | None = None,
) -> Topology:
    """A MeshTopologyExtract that makes a quad round each flagged edge.

    Give the rings as `neighbours`; as `keys`, `queries` and `steps`; or as `coords` and `rings`.
    """
    return Topology(*_build("MeshTopologyExtract", locals())[:3])


def case_table_mesh(
    cases: ir.Value, table: Tensor, keys: Tensor, steps: Tensor, *, name: str | None = None
) -> Topology:
    """A MeshTopologyExtract that looks up each cell's triangles, and welds their corners."""
    return Topology(*_build("MeshTopologyExtract", locals())[:3])


def dual_marching_mesh(
    cell_keys: ir.Value,
    corner_keys: Tensor,
    inside: Tensor,
    touches: Tensor,
    strides: Tensor,
    *,
    repeats: Repeats | None = None,
    name: str | None = None,
) -> Patches:
    """A MeshTopologyExtract that does dual marching cubes round the corners that are inside."""
    return Patches(*_build("MeshTopologyExtract", locals())[:3])


def nodes_of(*outputs: ir.Value) -> list[ir.Node]:
    """The nodes behind `outputs` that are in no graph yet, in an order fit for `graph.extend`."""
    return ancestors(outputs, lambda value: value.graph is None)


def _value(tensor: Tensor) -> ir.Value:
    if isinstance(tensor, ir.Value):
        return tensor
    data = tensor if isinstance(tensor, ir.TensorProtocol) else ir.tensor(np.asarray(tensor))
    output = ir.Value(
        type=ir.TensorType(data.dtype), shape=ir.Shape(data.shape.numpy()), const_value=data
    )
    ir.node("Constant", [], {"value": data}, outputs=[output])
    return output


def _with_bias(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    if arguments["bias"] is not None:
        return arguments
    weight = _value(arguments["weight"])
    if weight.dtype is None or not weight.shape or not isinstance(weight.shape[0], int):
        raise ContractError("SparseConv3D: give a bias, or a weight of known dtype and shape")
    return {**arguments, "weight": weight, "bias": np.zeros(weight.shape[0], weight.dtype.numpy())}


def _build(op_type: str, arguments: Mapping[str, Any], form_name: str = "") -> Sequence[ir.Value]:
    """Make a node from a factory's arguments, in the first form that takes the tensors given."""
    op = registry.lookup(registry.DOMAIN, op_type)
    given = {key: value for key, value in arguments.items() if value is not None and key != "name"}
    if {"queries", "steps"} <= given.keys():
        given.setdefault("grid", [-1])
    signatures = {
        form.name: [o.name for o in form.inputs if not o.when or o.name in given]
        for form in op.forms
    }
    tensors = {key for key in given if any(key in names for names in signatures.values())}
    for form, names in signatures.items():
        if tensors == set(names) and form_name in ("", form):
            inputs = [_value(given.pop(key)) for key in names]
            return registry.build_node(op, form, inputs, given, arguments["name"]).outputs
    options = " or ".join(dict.fromkeys(f"({', '.join(names)})" for names in signatures.values()))
    raise ContractError(f"{op_type}: give {options}, not ({', '.join(sorted(tensors))})")
