"""SparseWindowAttention: a softmax that a same-group mask confines."""

from . import forms, masked

RULES = [*masked.RULES, forms.coordinate, forms.keyed]
