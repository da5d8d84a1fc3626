"""Algebra on fused ops."""

from . import epilogue, per_row, sharing, subdivided

RULES = [*epilogue.RULES, *per_row.RULES, *subdivided.RULES, *sharing.RULES]
