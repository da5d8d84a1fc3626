"""Translations of the operators that PyTorch's exporter refuses, or gets wrong.

Parameters are named as in each operator's schema, since the exporter passes some by keyword.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from onnxscript.function_libs.torch_lib.ops import core

from companionforge_rewrite.pytorch.translations import (
    attention,
    indexing,
    integers,
    loops,
    scatters,
    sorts,
)
from companionforge_rewrite.pytorch.translations.races import order_scatters

__all__ = ["TRANSLATIONS", "order_scatters"]

aten = torch.ops.aten

TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.searchsorted.Tensor: loops.searchsorted,
    aten.searchsorted.Scalar: loops.searchsorted,
    aten.bucketize.Tensor: loops.bucketize,
    aten.bucketize.Scalar: loops.bucketize,
    aten.sort.default: sorts.sort,
    aten.sort.stable: sorts.sort,
    aten.isin.Tensor_Tensor: loops.isin,
    aten.isin.Scalar_Tensor: loops.isin,
    aten.cummax.default: functools.partial(loops.running_extreme, "GreaterOrEqual"),
    aten.cummin.default: functools.partial(loops.running_extreme, "LessOrEqual"),
    aten._unique.default: sorts.on_wide_dtypes(core.aten__unique),
    aten._unique2.default: sorts.on_wide_dtypes(core.aten__unique2),
    aten.unique_dim.default: sorts.on_wide_dtypes(core.aten_unique_dim),
    aten.unique_consecutive.default: sorts.on_wide_dtypes(core.aten_unique_consecutive),
    aten.remainder.Scalar: integers.remainder,
    aten.div.Tensor_mode: integers.rounded_division,
    aten.div.Scalar_mode: integers.rounded_division,
    operator.floordiv: integers.size_quotient,
    aten.sum.dim_IntList: integers.exact_sum,
    aten.__lshift__.Tensor: core.aten_bitwise_left_shift,
    aten.__rshift__.Tensor: core.aten_bitwise_right_shift,
    torch.ops.prims.prod.default: integers.product,
    aten.scatter_add.default: scatters.scatter_add,
    aten.index_reduce.default: scatters.index_reduce,
    aten.index_put.default: indexing.index_put,
    aten._unsafe_index_put.default: indexing.index_put,
    aten.index.Tensor: indexing.index,
    aten.scatter_reduce.two: scatters.scatter_reduce,
    aten.scaled_dot_product_attention.default: attention.attention,
}
