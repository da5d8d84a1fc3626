"""The meaning of each standard operator: its output's shape, and a formula for one element."""

from companionforge_rewrite.analysis.operators import (  # noqa: F401  (they register themselves)
    elementwise,
    gathers,
    layout,
    reductions,
    scatters,
    sorts,
)
