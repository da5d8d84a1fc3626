"""The CPU back end. Importing this loads Numba, and each kernel compiles on its first use."""

import functools
from typing import Any

import numpy as arrays
import onnx_ir as ir

from companionforge_rewrite.kernels.backend import Table
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.cpu.attention import attend
from companionforge_rewrite.kernels.cpu.conv import (
    convolve_children,
    convolve_pairs,
    convolve_parents,
    convolve_search,
    convolve_table,
)
from companionforge_rewrite.kernels.cpu.downsample import reduce
from companionforge_rewrite.kernels.cpu.dual_grid import make_quads
from companionforge_rewrite.kernels.cpu.dual_marching import (
    corner_signs,
    patch_quads,
    patch_vertices,
    touched_cells,
)
from companionforge_rewrite.kernels.cpu.groups import first_equal_rows
from companionforge_rewrite.kernels.cpu.indices import sort_by_label, wrap_indices
from companionforge_rewrite.kernels.cpu.keys import first_stray_query, number_cells
from companionforge_rewrite.kernels.cpu.marching_cubes import weld
from companionforge_rewrite.kernels.cpu.masks import find_suspects
from companionforge_rewrite.kernels.cpu.neighbours import find
from companionforge_rewrite.kernels.cpu.parallel import THIS_THREAD
from companionforge_rewrite.kernels.cpu.sites import reached_sites
from companionforge_rewrite.kernels.cpu.sorting import number_members, sorted_groups
from companionforge_rewrite.kernels.cpu.subdivide import subdivide
from companionforge_rewrite.kernels.cpu.upsample import gather
from companionforge_rewrite.kernels.cpu.voxels import coarsen, first_outside, parents_of

data_type = functools.cache(ir.DataType.from_numpy)
native_dtype = ir.DataType.numpy
on_host = arrays.asarray


def constant(_: Call[Any], table: Table) -> Table:
    return table
