"""Where a strided convolution or pool has an output."""

import torch
import triton.language as tl
from torch import Tensor

from companionforge_rewrite.kernels.backend import Triple
from companionforge_rewrite.kernels.forms.geometry import as_columns, tap_offsets
from companionforge_rewrite.kernels.triton.launching import Kernel, items, load_rows
from companionforge_rewrite.kernels.triton.tensors import uploaded


def reached_sites(
    coords: Tensor, batch_column: int, geometry: tuple[Triple, ...]
) -> tuple[Tensor, Tensor]:
    kernel, stride, dilation, padding, out_shape = geometry
    offsets, strides, sizes = (
        uploaded(table, coords.device)
        for table in (
            tap_offsets(kernel, dilation, padding, batch_column),
            as_columns(stride, batch_column, 1),
            as_columns(out_shape, batch_column),
        )
    )
    marks = coords.new_empty((len(coords), len(offsets)), dtype=torch.int8)
    _mark_taps.over(marks.numel())(
        coords, offsets, strides, sizes, marks, len(offsets), coords.shape[1], batch_column
    )
    rows, taps = marks.nonzero(as_tuple=True)
    return (coords[rows] - offsets[taps]) // strides, rows


@Kernel
def _mark_taps(
    coords: tl.tensor,
    offsets: tl.tensor,
    strides: tl.tensor,
    sizes: tl.tensor,
    marks: tl.tensor,
    TAPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BATCH_COLUMN: tl.constexpr,
    count: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    places, is_live = items(count, BLOCK)
    columns = tl.arange(0, 4)
    is_axis = (columns < COLUMNS) & (columns != BATCH_COLUMN)
    stride = tl.load(strides + columns, is_axis, 1)[None, :]
    size = tl.load(sizes + columns, is_axis, 1)[None, :]
    # Should this wrap, it is still far outside the grid.
    reach = load_rows(coords, places // TAPS, is_live, columns, COLUMNS).to(tl.int64)
    reach -= load_rows(offsets, places % TAPS, is_live, columns, COLUMNS)
    site = reach // stride
    is_site = (reach >= 0) & (site < size) & (site * stride == reach)
    tl.store(marks + places, tl.min((is_site | ~is_axis[None, :]).to(tl.int32), 1), is_live)
