"""A parallel loop for compiled code, on threads that the caller lends.

A pool of our own would fight onnxruntime's, whose threads spin between nodes.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from companionforge_rewrite.kernels.backend import NO_FAULT
from companionforge_rewrite.kernels.cpu.jit import inline, intrinsic

# The address of `status parallel_for(pool, task, count, batches, data)`, and its first argument.
Threads = tuple[int, int]
THIS_THREAD: Threads = (0, 0)

_WORD = ir.IntType(64)
_TASK = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _WORD])
_PARALLEL_FOR = ir.FunctionType(_WORD, [_WORD, _TASK.as_pointer(), _WORD, _WORD, cgutils.voidptr_t])
_ARGUMENTS, _FAULT, _ERROR_CODE, _EXCEPTION = range(4)


@inline
def block_range(block: int, size: int, count: int) -> range:
    """A block's share of `range(count)`, unsigned."""
    return range(np.uint64(block * size), np.uint64(min((block + 1) * size, count)))


@intrinsic
def parallel_for(typing: Any, threads: Any, task: Any, count: Any, arguments: Any) -> Any:
    """Call `task(index, *arguments)` for each index below `count`, in any order.

    A task returns a row at fault or NO_FAULT, and this returns the least such row.
    """
    task_signature = typing.resolve_function_type(task, (types.int64, *arguments), {})

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        address, pool = cgutils.unpack_tuple(builder, values[0])
        total = values[2]
        exception_type = builder.function.args[1].type.pointee
        frame_type = ir.LiteralStructType([values[3].type, _WORD, ir.IntType(32), exception_type])
        frame = cgutils.alloca_once(builder, frame_type, zfill=True)
        builder.store(values[3], _field(builder, frame, _ARGUMENTS))
        builder.store(_WORD(NO_FAULT), _field(builder, frame, _FAULT))
        data = builder.bitcast(frame, cgutils.voidptr_t)
        compiled = task.dispatcher.overloads[task_signature.args]
        callback, status = _callback(context, builder.module, compiled, arguments, frame_type)

        with builder.if_else(cgutils.is_null(builder, address)) as (alone, pooled):
            with alone, cgutils.for_range(builder, total) as loop:
                builder.call(callback, [data, loop.index])
            with pooled:
                function = builder.inttoptr(address, _PARALLEL_FOR.as_pointer())
                refusal = builder.call(function, [pool, callback, total, _WORD(0), data])
                with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, refusal)):
                    message = "the thread pool failed to run a kernel"
                    context.call_conv.return_user_exc(builder, RuntimeError, (message,))

        code = builder.load(_field(builder, frame, _ERROR_CODE))
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, code)):
            exception = builder.load(_field(builder, frame, _EXCEPTION))
            raised = status._replace(code=code, excinfoptr=exception)
            context.call_conv.return_status_propagate(builder, raised)
        return builder.load(_field(builder, frame, _FAULT))

    return types.int64(threads, task, types.int64, arguments), emit


def _callback(context: Any, module: Any, task: Any, arguments: Any, frame_type: Any) -> Any:
    """Emit the C function that runs one task on a frame's arguments, and leaves its outcome."""
    function = ir.Function(module, _TASK, module.get_unique_name("task"))
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    frame = builder.bitcast(function.args[0], frame_type.as_pointer())
    values = cgutils.unpack_tuple(builder, builder.load(_field(builder, frame, _ARGUMENTS)))
    signature = task.signature
    values = [
        context.cast(builder, *conversion)
        for conversion in zip(values, arguments, signature.args[1:], strict=True)
    ]
    context.add_linking_libs([task.library])
    status, fault = context.call_internal_no_propagate(
        builder, task.fndesc, signature, [function.args[1], *values]
    )
    with cgutils.if_unlikely(builder, status.is_error):
        builder.store(status.code, _field(builder, frame, _ERROR_CODE))
        builder.store(status.excinfoptr, _field(builder, frame, _EXCEPTION))
        builder.ret_void()
    # Unsigned, NO_FAULT is above every row.
    builder.atomic_rmw("umin", _field(builder, frame, _FAULT), fault, "monotonic")
    builder.ret_void()
    return function, status


def _field(builder: Any, frame: Any, index: int) -> Any:
    return cgutils.gep_inbounds(builder, frame, 0, index)
