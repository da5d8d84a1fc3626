"""SparseWindowAttention: a softmax that a same-group mask confines."""

from . import forms, masked, rearranged

RULES = [*rearranged.RULES, *masked.RULES, forms.coordinate, forms.keyed]
