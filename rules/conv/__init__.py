"""SparseConv3D: a sum of gather-or-zero products, in the most specific form that is proven."""

from . import forms, indexed, pairs, tap_sum

RULES = [
    *tap_sum.RULES,
    forms.coordinate,
    forms.strided,
    forms.keyed,
    forms.searched,
    indexed.indexed,
    *pairs.RULES,
]
