"""Networks of spconv's layers: traced on our `layers`, and checked against the `real` ones."""

from companionforge_rewrite.pytorch.spconv.layers import STAND_INS, refuse_unequal_repeats
from companionforge_rewrite.pytorch.spconv.patching import (
    Forwards,
    has_layers,
    traceable_tensors,
    with_forwards,
)
from companionforge_rewrite.pytorch.spconv.real import REAL

__all__ = [
    "REAL",
    "STAND_INS",
    "Forwards",
    "has_layers",
    "refuse_unequal_repeats",
    "traceable_tensors",
    "with_forwards",
]
