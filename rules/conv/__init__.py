"""SparseConv3D: a sum of gather-or-zero products, in the most specific form that is proven."""

from . import coordinate, indexed, keyed, tap_sum

RULES = [*tap_sum.RULES, coordinate.coordinate, keyed.keyed, indexed.indexed]
