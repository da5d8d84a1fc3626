"""float16 and bfloat16 to and from float32. Numba has neither type, so this works on their bits."""

from typing import Any

import numpy as np
import onnx_ir as ir

from companionforge_rewrite.kernels.backend import NO_FAULT
from companionforge_rewrite.kernels.cpu.jit import Array, entry, inline, native
from companionforge_rewrite.kernels.cpu.parallel import Threads, parallel_for
from companionforge_rewrite.kernels.cpu.simd import ceil_div

FLOAT32 = np.dtype(np.float32)
_BFLOAT16 = ir.DataType.BFLOAT16.numpy()

_CHUNK = 1 << 15
_REBIAS = (127 - 15) << 23  # from float16's exponent to float32's
_INFINITY = 0x7F800000


def widen(array: Array, threads: Threads) -> Array:
    """`array` as float32, which is no copy if it is that already."""
    if array.dtype == FLOAT32:
        return array
    wide = np.empty(array.shape, FLOAT32)
    bfloat = array.dtype == _BFLOAT16
    _widen(threads, array.ravel().view(np.uint16), wide.ravel().view(np.uint32), bfloat)
    return wide


def wide_stand_in(out: Array) -> Array:
    """Where to compute `out` in float32, before `narrow`."""
    return out if out.dtype == FLOAT32 else np.empty(out.shape, FLOAT32)


def narrow(wide: Array, out: Array, threads: Threads) -> None:
    """Round float32 into `out`, to the nearest and ties to even."""
    if wide is out:
        return
    bfloat = out.dtype == _BFLOAT16
    _narrow(threads, wide.ravel().view(np.uint32), out.ravel().view(np.uint16), bfloat)


@inline
def _float(bits: int) -> Any:
    return np.uint32(bits).view(np.float32)


@inline
def _bits(value: Any) -> Any:
    return np.float32(value).view(np.uint32)


@inline
def _round_off(bits: int, count: int) -> int:
    return (bits + (1 << (count - 1)) - 1 + ((bits >> count) & 1)) >> count


@inline
def _from_float16(bits: int) -> int:
    magnitude = bits & 0x7FFF
    wide = (magnitude << 13) + _REBIAS
    if magnitude >= 0x7C00:
        wide |= _INFINITY
    if magnitude < 0x0400:
        wide = _bits(np.float32(np.int32(magnitude)) * np.float32(2.0**-24))
    return wide | (bits & 0x8000) << 16


@inline
def _to_float16(bits: int) -> int:
    magnitude = bits & 0x7FFFFFFF
    half = min(_round_off(magnitude - _REBIAS, 13), 0x7C00)
    if magnitude > _INFINITY:
        half = 0x7E00
    if magnitude < _REBIAS + (1 << 23):
        # Floats just above one half are spaced as subnormal float16 are, so the sum rounds for us.
        half = _bits(_float(magnitude) + np.float32(0.5)) & 0x7FF
    return half | (bits >> 16) & 0x8000


@inline
def _to_bfloat16(bits: int) -> int:
    return 0x7FC0 if bits & 0x7FFFFFFF > _INFINITY else _round_off(bits, 16)


@native
def _widen_chunk(chunk: int, source: Array, target: Array, bfloat: bool) -> int:
    source, target = source[chunk * _CHUNK :], target[chunk * _CHUNK :]
    for i in range(min(_CHUNK, len(source))):
        target[i] = source[i] << 16 if bfloat else _from_float16(source[i])
    return NO_FAULT


@native
def _narrow_chunk(chunk: int, source: Array, target: Array, bfloat: bool) -> int:
    source, target = source[chunk * _CHUNK :], target[chunk * _CHUNK :]
    for i in range(min(_CHUNK, len(source))):
        target[i] = _to_bfloat16(source[i]) if bfloat else _to_float16(source[i])
    return NO_FAULT


@entry
def _widen(threads: Threads, source: Array, target: Array, bfloat: bool) -> None:
    parallel_for(threads, _widen_chunk, ceil_div(len(source), _CHUNK), (source, target, bfloat))


@entry
def _narrow(threads: Threads, source: Array, target: Array, bfloat: bool) -> None:
    parallel_for(threads, _narrow_chunk, ceil_div(len(source), _CHUNK), (source, target, bfloat))
