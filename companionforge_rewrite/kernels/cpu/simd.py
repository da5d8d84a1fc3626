"""Vectors of float32 for compiled code, as wide as the CPU's registers or a multiple of that.

A scalar stands for a vector of equal lanes. Memory is a contiguous array and a flat offset, which
is checked only under NUMBA_BOUNDSCHECK.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target

from companionforge_rewrite.kernels.cpu.jit import Array, inline, intrinsic, native

Vector = Any


def register_file(triple: str, features: str) -> tuple[int, int]:
    """The float32 lanes of a vector register, and the number of those registers."""
    enabled = features.split(",")
    if "+avx512f" in enabled:
        return 16, 32
    if "+avx" in enabled:
        return 8, 16
    return 4, 32 if triple.startswith(("aarch64", "arm64")) else 16


_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
LANES, REGISTERS = register_file(_TRIPLE, _FEATURES)
CACHE_LINE = 16  # floats
PREFETCHED = 4 * CACHE_LINE  # of a longer row, the hardware fetches the rest in time

_INT32 = ir.IntType(32)


class _VectorType(types.Type):
    def __init__(self, width: int) -> None:
        super().__init__(f"float32x{width}")
        self.llvm = ir.VectorType(ir.FloatType(), width)


@extending.register_model(_VectorType)
class _VectorModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)  # type: ignore[no-untyped-call]


def _pointer(
    context: Any, builder: Any, signature: Any, values: Any, vector: Any, count: Any = None
) -> Any:
    array, offset = context.make_array(signature.args[0])(context, builder, values[0]), values[1]
    if context.enable_boundscheck:
        stop = builder.add(offset, count or offset.type(vector.count))
        for end in (offset, builder.sub(stop, offset.type(1))):
            cgutils.do_boundscheck(context, builder, end, array.nitems)
    return builder.bitcast(builder.gep(array.data, [offset], inbounds=True), vector.as_pointer())


def _splat(builder: Any, single: Any, width: int) -> Any:
    return builder.shuffle_vector(single, single, ir.VectorType(_INT32, width)(None))


@intrinsic
def load(_: Any, array: Any, offset: Any, width: Any) -> Any:
    """The `width` floats from `offset` on. `width` is a constant."""
    vector = _VectorType(width.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, values, vector.llvm), align=4)

    return vector(array, types.int64, width), emit


@intrinsic
def broadcast(_: Any, array: Any, offset: Any, width: Any) -> Any:
    """The float at `offset`, in each of `width` lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _pointer(context, builder, signature, values, _VectorType(1).llvm)
        return _splat(builder, builder.load(pointer, align=4), width.literal_value)

    return _VectorType(width.literal_value)(array, types.int64, width), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _pointer(context, builder, signature, values, vector.llvm)
        builder.store(values[2], pointer, align=4)

    return types.none(array, types.int64, vector), emit


def _first_lanes(builder: Any, count: Any, width: int) -> Any:
    lanes = ir.VectorType(_INT32, width)
    counts = builder.insert_element(lanes(None), builder.trunc(count, _INT32), _INT32(0))
    return builder.icmp_signed("<", lanes(list(range(width))), _splat(builder, counts, width))


def _masked(builder: Any, action: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    name = f"llvm.masked.{action}.v{LANES}f32.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@intrinsic
def load_part(_: Any, array: Any, offset: Any, count: Any) -> Any:
    """A register of `count` floats, at least one, and then zeros."""
    vector = _VectorType(LANES)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _pointer(context, builder, signature, values, vector.llvm, values[2])
        mask = _first_lanes(builder, values[2], LANES)
        return _masked(builder, "load", vector.llvm, pointer, _INT32(4), mask, vector.llvm(None))

    return vector(array, types.int64, types.int64), emit


@intrinsic
def store_part(_: Any, array: Any, offset: Any, count: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _pointer(context, builder, signature, values, vector.llvm, values[2])
        mask = _first_lanes(builder, values[2], LANES)
        _masked(builder, "store", ir.VoidType(), values[3], pointer, _INT32(4), mask)

    return types.none(array, types.int64, types.int64, vector), emit


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start to bring the cache line at `offset` in."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _pointer(context, builder, signature, values, _VectorType(1).llvm)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, keep_nearest, as_data = _INT32(0), _INT32(3), _INT32(1)
        address = builder.bitcast(pointer, cgutils.voidptr_t)
        builder.call(function, [address, for_reading, keep_nearest, as_data])

    return types.none(array, types.int64), emit


@inline
def prefetch_row(array: Array, start: int, length: int) -> None:
    """The hardware cannot guess where scattered rows lie."""
    if length:
        last = min(length, PREFETCHED) - 1
        for offset in range(0, last, CACHE_LINE):
            prefetch(array, start + offset)
        prefetch(array, start + last)  # a row that is not aligned has one more line


@intrinsic
def zeros(_: Any, width: Any) -> Any:
    vector = _VectorType(width.literal_value)
    return vector(width), lambda *_: vector.llvm(None)


def _lanewise(operation: Callable[..., Any], *operands: Any) -> Any:
    """The signature and emitter of `operation(builder, *vectors)`, or None if none is a vector."""
    vector = next((kind for kind in operands if isinstance(kind, _VectorType)), None)
    if vector is None:
        return None

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        def as_vector(value: Any, kind: Any) -> Any:
            if kind == vector:
                return value
            scalar = context.cast(builder, value, kind, types.float32)
            single = builder.insert_element(_VectorType(1).llvm(None), scalar, _INT32(0))
            return _splat(builder, single, vector.llvm.count)

        return operation(builder, *map(as_vector, values, operands))

    return vector(*operands), emit


def _binary(operation: Callable[[Any, Any, Any], Any]) -> Callable[..., Vector]:
    return intrinsic(lambda _, left, right: _lanewise(operation, left, right))


add = _binary(ir.IRBuilder.fadd)
subtract = _binary(ir.IRBuilder.fsub)
times = _binary(ir.IRBuilder.fmul)
divide = _binary(ir.IRBuilder.fdiv)
# Where either is NaN, this gives the second.
maximum = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@_binary
def maximum_or_nan(builder: Any, a: Any, b: Any) -> Any:
    first = builder.or_(builder.fcmp_ordered(">=", a, b), builder.fcmp_unordered("uno", a, a))
    return builder.select(first, a, b)


@intrinsic
def where_negative(_: Any, tested: Any, then: Any, otherwise: Any) -> Any:
    def operation(builder: Any, x: Any, a: Any, b: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", x, x.type(None)), a, b)

    return _lanewise(operation, tested, then, otherwise)


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`, in one instruction where the CPU has it."""

    def operation(builder: Any, a: Any, b: Any, c: Any) -> Any:
        return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])

    return _lanewise(operation, left, right, addend)


@intrinsic
def _low_bits_as_exponent(_: Any, vector: Any) -> Any:
    def operation(builder: Any, floats: Any) -> Any:
        integers = ir.VectorType(_INT32, floats.type.count)
        shifted = builder.shl(builder.bitcast(floats, integers), integers([23] * integers.count))
        return builder.bitcast(shifted, floats.type)

    return _lanewise(operation, vector)


# Adding this rounds a float32 to an integer, and leaves that as a biased exponent in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_LOG2_E = 1 / math.log(2)
_LN2_HIGH = 355 / 512  # so short that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_TAYLOR = tuple(1 / math.factorial(power) for power in range(6, -1, -1))


@inline
def exp(x: Vector) -> Vector:
    """`e ** x` for `x <= 0`, as `2 ** n * e ** r` with a small `r`. It is zero from -88 down."""
    x = maximum(-88.0, x)
    rounded = multiply_add(x, _LOG2_E, _ROUNDER)
    n = subtract(rounded, _ROUNDER)
    r = multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))
    series = multiply_add(r, _TAYLOR[0], _TAYLOR[1])
    for coefficient in _TAYLOR[2:]:
        series = multiply_add(series, r, coefficient)
    return times(series, _low_bits_as_exponent(rounded))


@inline
def copy(source: Array, start: int, target: Array, offset: int, count: int, factor: float) -> None:
    """Write `count` floats, each times `factor`."""
    whole = count - count % LANES
    for i in range(0, whole, LANES):
        store(target, offset + i, times(load(source, start + i, LANES), factor))
    if whole < count:
        rest = count - whole
        store_part(
            target, offset + whole, rest, times(load_part(source, start + whole, rest), factor)
        )


@inline
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


@inline
def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


@native
def aligned_zeros(count: int) -> Array:
    """Zeros that start on a cache line, so that no vector of them straddles two."""
    spare = np.zeros(count + CACHE_LINE, np.float32)
    start = -(np.int64(spare.ctypes.data) // spare.itemsize) % CACHE_LINE
    return spare[start : start + count]
