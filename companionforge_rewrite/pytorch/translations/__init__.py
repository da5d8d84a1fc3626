"""Translations of the operators that PyTorch's exporter refuses, or gets wrong.

Parameters are named as in each operator's schema, since the exporter passes some by keyword.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from onnxscript.function_libs.torch_lib.ops import core

from companionforge_rewrite.pytorch.translations import (
    arithmetic,
    attention,
    einsum,
    functions,
    indexing,
    layout,
    loops,
    norms,
    numbers,
    powers,
    reductions,
    scatters,
    sorts,
)
from companionforge_rewrite.pytorch.translations.mending import mend
from companionforge_rewrite.pytorch.translations.operands import DOUBLE, op

__all__ = ["TRANSLATIONS", "mend"]

_ON_NUMBERS: dict[Any, Callable[..., Any]] = {
    operator.add: numbers.arithmetic(op.Add),
    operator.sub: numbers.arithmetic(op.Sub),
    operator.mul: numbers.arithmetic(op.Mul),
    operator.truediv: numbers.arithmetic(op.Div, DOUBLE),
    operator.floordiv: numbers.arithmetic(arithmetic.floor_divide),
    operator.mod: numbers.arithmetic(arithmetic.remainder),
    operator.pow: numbers.arithmetic(powers.power),
    operator.lshift: numbers.arithmetic(core.aten_bitwise_left_shift),
    operator.rshift: numbers.arithmetic(core.aten_bitwise_right_shift),
    operator.pos: numbers.arithmetic(op.Identity),
    operator.neg: numbers.arithmetic(op.Neg),
    operator.abs: numbers.arithmetic(op.Abs),
    operator.eq: numbers.comparison(op.Equal),
    operator.ne: numbers.comparison(lambda a, b: op.Not(op.Equal(a, b))),
    operator.lt: numbers.comparison(op.Less),
    operator.le: numbers.comparison(op.LessOrEqual),
    operator.gt: numbers.comparison(op.Greater),
    operator.ge: numbers.comparison(op.GreaterOrEqual),
    math.floor: numbers.to_integer(op.Floor),
    math.ceil: numbers.to_integer(op.Ceil),
    math.trunc: numbers.to_integer(op.Identity),
    round: numbers.round_,
    torch.sym_int: numbers.to_integer(op.Identity),
    torch.sym_float: numbers.arithmetic(op.Identity, DOUBLE),
    torch.sym_max: numbers.arithmetic(op.Max),
    torch.sym_min: numbers.arithmetic(op.Min),
    torch.sym_ite: numbers.choice,
    torch._sym_sqrt: numbers.arithmetic(op.Sqrt, DOUBLE),  # type: ignore[attr-defined]
}

# The keys name overloads in `torch.ops.aten`.
_ON_TENSORS: dict[str, Callable[..., Any]] = {
    "_local_scalar_dense item": numbers.item,
    "scalar_tensor": numbers.scalar_tensor,
    "arange arange.start arange.start_step": numbers.arange,
    "full": numbers.full,
    "full_like fill.Scalar": numbers.full_like,
    "new_full": numbers.new_full,
    "where.self": arithmetic.where,
    "masked_fill.Scalar masked_fill.Tensor": arithmetic.masked_fill,
    "clamp clamp_min clamp_min.Tensor": arithmetic.clamp,
    "clamp_max clamp_max.Tensor": lambda self, max: arithmetic.clamp(self, None, max),
    "fmax": arithmetic.number_among("Max"),
    "fmin": arithmetic.number_among("Min"),
    "copysign.Tensor": functions.copy_sign,
    "signbit": functions.sign_bit,
    "add.Tensor add.Scalar": arithmetic.add,
    "mul.Tensor mul.Scalar": arithmetic.scaling(core.aten_mul),
    "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode": arithmetic.divide,
    "floor_divide floor_divide.Scalar": arithmetic.floor_divide,
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": arithmetic.remainder,
    "fmod.Tensor fmod.Scalar": arithmetic.fmod,
    "pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar": powers.power,
    "__lshift__.Tensor __lshift__.Scalar": arithmetic.shift(core.aten_bitwise_left_shift),
    "__rshift__.Tensor __rshift__.Scalar": arithmetic.shift(core.aten_bitwise_right_shift),
    "log2": functions.in_doubles(functions.logarithm(2)),
    "log10": functions.in_doubles(functions.logarithm(10)),
    "log1p": functions.in_doubles(functions.log1p),
    "expm1": functions.in_doubles(functions.expm1),
    "log_sigmoid": functions.log_sigmoid,
    "logaddexp": functions.log_add_exp,
    "hypot": functions.hypotenuse,
    "atan2": functions.atan2,
    "isinf": functions.is_inf,
    "relu": arithmetic.relu,
    "sign": arithmetic.sign,
    "sum sum.dim_IntList": reductions.total,
    "mean mean.dim": reductions.mean,
    "var.correction": reductions.variance,
    "linalg_vector_norm": reductions.norm,
    "logsumexp": reductions.log_sum_exp,
    "prod prod.dim_int": reductions.product,
    "cumsum": reductions.running_total,
    "cumprod": reductions.running_products,
    "any any.dim any.dims": reductions.quantifier("ReduceMax"),
    "all all.dim all.dims": reductions.quantifier("ReduceMin"),
    "max amax": partial(reductions.extreme, "Max"),
    "min amin": partial(reductions.extreme, "Min"),
    "argmax": partial(reductions.place_of_extreme, "Max"),
    "argmin": partial(reductions.place_of_extreme, "Min"),
    "max.dim": partial(reductions.extreme_and_place, "Max"),
    "min.dim": partial(reductions.extreme_and_place, "Min"),
    "cummax": partial(loops.running_extreme, "GreaterOrEqual"),
    "cummin": partial(loops.running_extreme, "LessOrEqual"),
    "_cdist_forward": reductions.distances,
    "_native_batch_norm_legit.no_stats": norms.batch_norm,
    "layer_norm": norms.layer_norm,
    "group_norm": norms.group_norm,
    "instance_norm": norms.instance_norm,
    "softmax.int": partial(norms.softmax, "Softmax"),
    "log_softmax.int": partial(norms.softmax, "LogSoftmax"),
    "baddbmm": einsum.scaled_product,
    "einsum": einsum.einsum,
    "scaled_dot_product_attention": attention.attention,
    "searchsorted.Tensor searchsorted.Scalar": loops.searchsorted,
    "bucketize.Tensor bucketize.Scalar": loops.bucketize,
    "isin.Tensor_Tensor isin.Scalar_Tensor": loops.isin,
    "sort sort.stable": sorts.sort,
    "kthvalue": sorts.kth_value,
    "median.dim": sorts.median,
    "median": sorts.median_of_all,
    "topk": sorts.largest_of,
    "_unique": lambda self, *_, **__: sorts.unique(self)[:2],
    "_unique2": sorts.unique,
    "unique_dim": sorts.unique_along,
    "unique_consecutive": sorts.unique_consecutive,
    "index.Tensor _unsafe_index.Tensor": indexing.index,
    "index_put _unsafe_index_put": indexing.index_put,
    "masked_select": indexing.masked_select,
    "nonzero": indexing.non_zero,
    "put": indexing.put,
    "histc": scatters.histogram,
    "scatter.src": scatters.scatter,
    "scatter_add": scatters.scatter_add,
    "scatter_reduce.two": scatters.scatter_reduce,
    "index_reduce": scatters.index_reduce,
    "embedding_bag.padding_idx": scatters.embedding_bag,
    "bincount": scatters.bincount,
    "reshape view_copy": core.aten_view,
    "flatten.using_ints": layout.flatten,
    "unflatten.int": layout.unflatten,
    "repeat_interleave.self_int": layout.repeat_each,
    "repeat_interleave.Tensor": layout.repeated_places,
    "squeeze.dim squeeze.dims": layout.squeeze,
    "roll": layout.roll,
    "narrow": layout.narrow,
    "copy": layout.copy,
    "diagonal diagonal_copy": layout.diagonal,
}


def _overload(name: str) -> Any:
    return operator.attrgetter(name if "." in name else f"{name}.default")(torch.ops.aten)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    **_ON_NUMBERS,
    **{_overload(name): own for names, own in _ON_TENSORS.items() for name in names.split()},
    torch.ops.prims.sum.default: lambda inp, dims, output_dtype=None: reductions.total(inp, dims),
    torch.ops.prims.var.default: lambda inp, dims, correction=1, output_dtype=None: (
        reductions.variance(inp, dims, correction)
    ),
}
