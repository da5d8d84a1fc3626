"""The one load and the one save. A failure at any point leaves every existing file as it was."""

from companionforge_rewrite.files.converting import from_proto, to_proto, was_mended
from companionforge_rewrite.files.domains import drop_alias
from companionforge_rewrite.files.formats import is_binary, parse
from companionforge_rewrite.files.loading import check_apart, check_target, data_folder, load
from companionforge_rewrite.files.saving import is_too_large_to_embed, save
from companionforge_rewrite.files.staging import staged
from companionforge_rewrite.files.stand_ins import SparseTensor, map_of, restore
from companionforge_rewrite.files.tensors import (
    ComputedTensor,
    all_tensors,
    blocks,
    external_tensors,
)

__all__ = [
    "ComputedTensor",
    "SparseTensor",
    "all_tensors",
    "blocks",
    "check_apart",
    "check_target",
    "data_folder",
    "drop_alias",
    "external_tensors",
    "from_proto",
    "is_binary",
    "is_too_large_to_embed",
    "load",
    "map_of",
    "parse",
    "restore",
    "save",
    "staged",
    "to_proto",
    "was_mended",
]
