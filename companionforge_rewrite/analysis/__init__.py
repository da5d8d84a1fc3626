"""Analyses that rules ask for what a pattern cannot express. See docs/architecture.md.

- `facts`: each value's dtype, shape and constant contents, and any element as a formula
- `terms`, `algebra`, `logic`, `transform`, `evaluate`: those formulas
- `views`: seeing through layout
- `repeats`: whether the indices of a scatter are distinct
- `glue`: formulas back into nodes
"""

from companionforge_rewrite.analysis.facts import Facts, Source
from companionforge_rewrite.analysis.glue import Glue
from companionforge_rewrite.analysis.operators.site import INTERNAL_DOMAIN

__all__ = ["INTERNAL_DOMAIN", "Facts", "Glue", "Source"]
