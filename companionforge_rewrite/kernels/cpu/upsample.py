"""The copying of rows in SparseUpsample."""

from companionforge_rewrite.kernels.backend import MISSING, NO_FAULT
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.cpu.jit import Array, entry, native
from companionforge_rewrite.kernels.cpu.parallel import Threads, block_range, parallel_for
from companionforge_rewrite.kernels.cpu.rows import as_bytes, copy_row, rows_per_task
from companionforge_rewrite.kernels.cpu.simd import ceil_div


def gather(call: Call[Threads], parents: Array, stand_in: int) -> None:
    features = call.inputs[0]
    source, output = as_bytes(features), as_bytes(call.output(0, (len(parents), features.shape[1])))
    _copy_blocks(call.context, rows_per_task(source), source, parents, stand_in, output)


@native
def _copy_block(
    block: int, size: int, source: Array, parents: Array, stand_in: int, output: Array
) -> int:
    for row in block_range(block, size, len(parents)):
        parent = stand_in if parents[row] == MISSING else parents[row]
        if parent == MISSING:
            for byte in range(output.shape[1]):
                output[row, byte] = 0
        else:
            copy_row(source, parent, output, row)
    return NO_FAULT


@entry
def _copy_blocks(
    threads: Threads, size: int, source: Array, parents: Array, stand_in: int, output: Array
) -> None:
    arguments = (size, source, parents, stand_in, output)
    parallel_for(threads, _copy_block, ceil_div(len(parents), size), arguments)
