"""SparseUpsample: each form's way to its parents, and the copying of their rows."""

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.indices import checked
from companionforge_rewrite.kernels.jit import NO_FAULT, Array, entry, native
from companionforge_rewrite.kernels.neighbours import as_table, by_coords
from companionforge_rewrite.kernels.pages import MISSING
from companionforge_rewrite.kernels.parallel import Threads, block_range, parallel_for
from companionforge_rewrite.kernels.rows import as_bytes, copy_row, rows_per_task
from companionforge_rewrite.kernels.simd import ceil_div
from companionforge_rewrite.kernels.voxels import as_columns, check_limits, coarsen


def indexed(call: Call, features: Array, parents: Array) -> None:
    _gather(call, features, checked("parents", parents, len(features)), MISSING)


def coordinate(call: Call, features: Array, coords: Array, fine_coords: Array) -> None:
    attributes = call.attributes
    batch_column, orphans = attributes["batch_column"], attributes["orphans"]
    cells = coarsen(fine_coords, batch_column, attributes["factor"], (0, 0, 0))
    check_limits("coords", coords, attributes)
    check_limits("the parents of fine_coords", cells, attributes)
    if orphans != "zero" and len(cells) and not len(features):
        raise InputError(f"row 0 of fine_coords has no parent, and there is no {orphans} row")
    neighbours = by_coords(coords, cells, as_columns((0, 0, 0), batch_column), batch_column)
    stand_in = {"zero": MISSING, "first": 0, "last": len(features) - 1}[orphans]
    _gather(call, features, as_table(neighbours, call.threads).ravel(), stand_in)


def _gather(call: Call, features: Array, parents: Array, stand_in: int) -> None:
    """A parent that is MISSING is row `stand_in`, or zeros if that is MISSING too."""
    source, output = as_bytes(features), as_bytes(call.output(0, (len(parents), features.shape[1])))
    _copy_blocks(call.threads, rows_per_task(source), source, parents, stand_in, output)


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
