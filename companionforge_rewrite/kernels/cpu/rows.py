"""Copying whole rows as bytes, which is exact and serves every dtype."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from companionforge_rewrite.kernels.cpu.jit import Array, intrinsic

_TASK_BYTES = 1 << 17
_ROW_OVERHEAD = 64  # what finding a row costs, in bytes copied


def as_bytes(rows: Array) -> Array:
    return rows.view(np.uint8)


def rows_per_task(rows: Array, copies: int = 1) -> int:
    """How many of `rows` are worth a task, if each is copied that many times."""
    cost: int = rows.shape[1] * rows.itemsize + _ROW_OVERHEAD
    return _TASK_BYTES // (copies * cost) + 1


@intrinsic
def copy_row(_: Any, source: Any, row: Any, target: Any, place: Any) -> Any:
    """`target[place] = source[row]` for equally wide bytes, without Numba's test for overlap."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointers = []
        for kind, value, index in zip(signature.args[::2], values[::2], values[1::2], strict=True):
            array = context.make_array(kind)(context, builder, value)
            rows, width = cgutils.unpack_tuple(builder, array.shape)
            if context.enable_boundscheck:
                cgutils.do_boundscheck(context, builder, index, rows)
            pointers.append(builder.gep(array.data, [builder.mul(index, width)]))
        cgutils.raw_memcpy(builder, pointers[1], pointers[0], width, 1)

    return types.none(source, types.int64, target, types.int64), emit
