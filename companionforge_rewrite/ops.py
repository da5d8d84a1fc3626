"""Typed factories for the registered ops, on `ir.Value`s.

Each returns the output of a new node that is in no graph yet. An array stands for a constant, and
becomes a Constant node; `nodes_of(output)` lists what to add to a graph. The index inputs that you
give select the form. A bad attribute, dtype or shape raises `ContractError` at the call.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from companionforge_rewrite import registry
from companionforge_rewrite.errors import ContractError
from companionforge_rewrite.graphs import ancestors

__all__ = ["nodes_of", "sparse_conv3d", "sparse_window_attention"]

Tensor = ir.Value | ir.TensorProtocol | npt.ArrayLike


def sparse_conv3d(
    features: ir.Value,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    neighbours: Tensor | None = None,
    zero_row: Literal["none", "first", "last"] | None = None,
    keys: Tensor | None = None,
    queries: Tensor | None = None,
    steps: Tensor | None = None,
    grid: Tensor | None = None,
    outside: Literal["missing", "wrap"] | None = None,
    max_rows: int | None = None,
    coords: Tensor | None = None,
    batch_column: int | None = None,
    dilation: Sequence[int] | None = None,
    padding: Sequence[int] | None = None,
    lower: Sequence[int] | None = None,
    upper: Sequence[int] | None = None,
    name: str | None = None,
) -> ir.Value:
    """Convolve `features [rows, in]` with `weight [out, k0, k1, k2, in]`.

    Give the neighbours in one of three ways, which docs/ops.md defines:

    - `neighbours`, a table, with `zero_row`;
    - `keys`, `queries` and `steps`, with `grid`, `outside` and `max_rows`;
    - `coords`, with `batch_column`, `dilation`, `padding`, `lower` and `upper`.

    `bias` defaults to zeros, and `grid` to none.
    """
    weight = _value(weight)
    if keys is not None and grid is None:
        grid = [-1]
    return _build(
        "SparseConv3D",
        [features, weight, _zero_bias(weight) if bias is None else bias],
        {"neighbours": neighbours, "coords": coords}
        | {"keys": keys, "queries": queries, "steps": steps, "grid": grid},
        {"zero_row": zero_row, "outside": outside, "max_rows": max_rows}
        | {"batch_column": batch_column, "dilation": dilation, "padding": padding}
        | {"lower": lower, "upper": upper},
        name,
    )


def sparse_window_attention(
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    *,
    groups: Tensor | None = None,
    coords: Tensor | None = None,
    batch_column: int | None = None,
    window: Sequence[int] | None = None,
    shift: Sequence[int] | None = None,
    scale: float | None = None,
    mask_value: float | None = None,
    mask_mode: Literal["add", "fill"] | None = None,
    name: str | None = None,
) -> ir.Value:
    """Attend within windows. `query`, `key` and `value` are `[rows, heads, channels]`.

    Give the windows in one of two ways, which docs/ops.md defines:

    - `groups [rows, digits]`, whose equal rows share a window;
    - `coords` and `window`, with `shift` and `batch_column`.
    """
    return _build(
        "SparseWindowAttention",
        [query, key, value],
        {"groups": groups, "coords": coords},
        {"batch_column": batch_column, "window": window, "shift": shift}
        | {"scale": scale, "mask_value": mask_value, "mask_mode": mask_mode},
        name,
    )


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


def _zero_bias(weight: ir.Value) -> npt.NDArray[Any]:
    if weight.dtype is None or not weight.shape or not isinstance(weight.shape[0], int):
        raise ContractError("SparseConv3D: give a bias, or a weight of known dtype and shape")
    return np.zeros(weight.shape[0], weight.dtype.numpy())


def _build(
    op_type: str,
    layer: Sequence[Tensor],
    indices: Mapping[str, Tensor | None],
    attributes: Mapping[str, object],
    name: str | None,
) -> ir.Value:
    op = registry.lookup(registry.DOMAIN, op_type)
    given = {key: tensor for key, tensor in indices.items() if tensor is not None}
    wanted = {form.name: [o.name for o in form.inputs[len(layer) :]] for form in op.forms}
    for form, names in wanted.items():
        if given.keys() == set(names):
            inputs = [_value(tensor) for tensor in (*layer, *(given[key] for key in names))]
            chosen = {key: value for key, value in attributes.items() if value is not None}
            return registry.build_node(op, form, inputs, chosen, name).outputs[0]
    options = " or ".join(f"({', '.join(names)})" for names in wanted.values())
    raise ContractError(f"{op_type}: give {options}, not ({', '.join(given)})")
