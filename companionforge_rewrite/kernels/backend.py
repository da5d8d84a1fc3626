"""The work that the forms leave to a back end.

A back end raises nothing on bad input. It returns the first row at fault, or NO_FAULT, and the form
words the error.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

if TYPE_CHECKING:
    from companionforge_rewrite.kernels.call import Call

Tensor = Any  # a contiguous numpy array or torch tensor, as the back end has them
Table = npt.NDArray[np.int64]  # a few numbers on the host
Triple = tuple[int, ...]

NO_FAULT = -1
MISSING = -1  # in place of a row
MAX_ROWS = 2**29 - 1  # the CPU's pages are numbered in 32 bits, and a row can open four
RUN = 128  # the terms that are summed in float32, before float64 takes over. More would drift


class Search(NamedTuple):
    """Tap `t` of query `m` finds the row of `keys` that equals `queries[m] + steps[t]`.

    All three hold keys, whose sums wrap, or else voxels, whose sums find nothing if they overflow.
    """

    keys: Tensor
    queries: Tensor
    steps: Tensor
    period: int = 0  # a negative sum of keys counts back from this
    batch_column: int = -1
    last_wins: bool = False  # of the rows that share a key. Otherwise the first does


class Groups(NamedTuple):
    """Group `g` has the rows `members[starts[g] : starts[g + 1]]`, in ascending order."""

    members: Tensor
    starts: Tensor


class Family(NamedTuple):
    """Where the taps of a subdivided voxel's children land, in terms of the parents' table."""

    columns: Table  # [children, slots]: the columns of that table that a child needs, or MISSING
    slots: Table  # [children, taps]: the one of those whose parent a tap lands in
    siblings: Table  # [children, taps]: on which of that parent's children


class Epilogue(NamedTuple):
    """What follows a convolution's sum."""

    activation: str
    slope: float
    residual: Tensor | None
    is_residual_last: bool


class Backend(Protocol):
    """A package with these names. Each function that makes an op's outputs takes the `call`."""

    @property
    def arrays(self) -> Any:
        """numpy or torch, for the few functions that the two share."""

    def data_type(self, dtype: Any, /) -> ir.DataType: ...

    def native_dtype(self, dtype: ir.DataType, /) -> Any: ...

    def constant(self, call: Call[Any], table: Table, /) -> Tensor:
        """`table` as a tensor that nothing will write to."""

    def on_host(self, tensor: Tensor, /) -> npt.NDArray[Any]: ...

    # Index work

    def wrap_indices(self, indices: Tensor, length: int, /) -> tuple[Tensor, int]:
        """As int64, with `length` added to the negative. One still out of range is at fault."""

    def first_outside(self, coords: Tensor, lower: Triple, upper: Triple, /) -> int: ...

    def coarsen(self, coords: Tensor, batch_column: int, size: Triple, shift: Triple, /) -> Tensor:
        """`floor((position + shift) / size)`, or 0 along an axis whose size is 0."""

    def number_cells(self, cells: Tensor, grid: Tensor, /) -> tuple[Tensor, int]:
        """Each cell's row-major number. A negative digit counts from the end."""

    def first_stray_query(self, search: Search, flags: Tensor | None, /) -> int:
        """The first with a tap that is `period` or more either side of zero.

        `flags` shares out each query's taps evenly among its columns. Those under a 0 may stray.
        """

    def find(self, call: Call[Any], search: Search, table: Tensor, /) -> int:
        """Fill `table` with the row that each tap finds, or MISSING. Return the first repeat."""

    def parents_of(self, coords: Tensor, factors: Tensor, offsets: Tensor, /) -> tuple[Tensor, int]:
        """The voxels that `subdivide` makes `coords` from. A row that it does not is at fault."""

    def first_equal_rows(self, digits: Tensor, /) -> Tensor:
        """For each row, the first that is equal to it, which may be itself."""

    def sort_by_label(self, labels: Tensor, count: int, /) -> tuple[Tensor, Tensor]:
        """The fields of the Groups that labels below `count` make."""

    def sorted_groups(self, digits: Tensor, columns: Triple | None, /) -> tuple[Tensor, Groups]:
        """The distinct rows, sorted by `columns` or else from left to right, and their equals."""

    def reached_sites(
        self, coords: Tensor, batch_column: int, geometry: tuple[Triple, ...], /
    ) -> tuple[Tensor, Tensor]:
        """The site and the row for each tap that finds a voxel, by ascending row.

        `geometry` is the kernel, stride, dilation, padding and output shape.
        """

    # Convolution and attention

    def convolve_table(
        self, call: Call[Any], table: Tensor, zeros_before: int, length: int, /
    ) -> int:
        """The entries index `length` rows, and one out of range is at fault.

        If that is one more than there are features, the extra row is zeros, and a negative entry
        counts from the end. Otherwise a negative entry is missing.
        """

    def convolve_search(self, call: Call[Any], search: Search, table: Tensor | None, /) -> int:
        """Fill `table` too, if one is given. At a repeated key, stop and return its row."""

    def convolve_parents(self, call: Call[Any], table: Tensor, family: Family, /) -> None:
        """For each child, given its parent's features and the parents' table from `find`."""

    def convolve_children(self, call: Call[Any], table: Tensor, family: Family, /) -> None:
        """The same, given the children's own features."""

    def convolve_pairs(
        self, call: Call[Any], sources: Tensor, taps: Tensor, targets: Tensor, out_rows: int, /
    ) -> None:
        """All indices are in range, and none is negative."""

    def attend(self, call: Call[Any], firsts: Tensor, scale: float, has_totals: bool, /) -> Tensor:
        """Attend among rows with equal `firsts`. Return the log of each softmax's denominator."""

    def find_suspects(
        self, call: Call[Any], firsts: Tensor, factor: float, slack: Tensor, /
    ) -> Tensor:
        """Where `log(other windows' rows) + |factor| |query| max|key|` passes a finite `slack`."""

    # Resampling

    def reduce(
        self, call: Call[Any], groups: Groups, output: Tensor, reduction: str, empty: float, /
    ) -> None:
        """Reduce the features into `output`, which has their dtype or float32."""

    def number_members(self, groups: Groups, labels: Tensor, /) -> None:
        """Set `labels` to each row's last group, or to MISSING."""

    def gather(self, call: Call[Any], parents: Tensor, stand_in: int, /) -> None:
        """A parent that is MISSING is row `stand_in`, or zeros if that is MISSING too."""

    def subdivide(
        self, call: Call[Any], keep: Tensor | None, factors: Tensor, offsets: Tensor, /
    ) -> int:
        """Return the number of children. `factors` and each offset go by column."""

    # Meshes

    def make_quads(self, call: Call[Any], rings: Tensor, splits: Tensor, by_edge: bool, /) -> int:
        """The outputs of a dual grid. A flag that is no split's number is at fault."""

    def weld(
        self, call: Call[Any], cases: Tensor, entries: Tensor, lengths: Tensor, /
    ) -> tuple[int, int]:
        """Return how many corners and vertices. A case lists its first `lengths[case]` entries."""

    def touched_cells(self, corner_keys: Tensor, touches: Tensor, steps: Tensor, /) -> Tensor:
        """The distinct `corner_keys[n] - steps[k]` where `touches[n, k]` is not 0, sorted."""

    def corner_signs(self, corners: Tensor, inside: Tensor, /) -> Tensor:
        """For each cell, bit `k` is set if its corner `k` exists and is inside."""

    def patch_quads(self, call: Call[Any], rings: Tensor, by_cell: tuple[Tensor, ...], /) -> int:
        """Return how many quads. `by_cell` is the signs, the cases and the first vertices."""

    def patch_vertices(
        self, fields: tuple[Tensor, ...], corners: Tensor, outputs: tuple[Tensor, ...], /
    ) -> None:
        """`fields` is a cell's key, row, case, first vertex, patch count and row of `corners`."""
