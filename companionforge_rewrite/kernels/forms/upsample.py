"""SparseUpsample: each form's way to its parents."""

from typing import Any

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.backend import MISSING, Tensor
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.forms.checks import checked
from companionforge_rewrite.kernels.forms.geometry import NO_SHIFT, as_columns
from companionforge_rewrite.kernels.forms.lookups import as_table, by_coords
from companionforge_rewrite.kernels.forms.strays import by_wrapping, has_strays


def indexed(call: Call[Any], features: Tensor, parents: Tensor) -> None:
    call.backend.gather(call, checked(call, "parents", parents, len(features)), MISSING)


def coordinate(call: Call[Any], features: Tensor, coords: Tensor, fine_coords: Tensor) -> None:
    batch_column, orphans = call.attributes["batch_column"], call.attributes["orphans"]
    cells = call.backend.coarsen(fine_coords, batch_column, call.attributes["factor"], NO_SHIFT)
    strays = (
        has_strays(call, "coords", coords),
        has_strays(call, "the parents of fine_coords", cells),
    )
    if orphans != "zero" and len(cells) and not len(features):
        raise InputError(f"row 0 of fine_coords has no parent, and there is no {orphans} row")
    find = by_wrapping if any(strays) else by_coords
    search = find(call, coords, cells, as_columns(NO_SHIFT, batch_column))
    parents = as_table(call, search, features)
    stand_in = {"zero": MISSING, "first": 0, "last": len(features) - 1}[orphans]
    call.backend.gather(call, parents.ravel(), stand_in)
