"""MeshTopologyExtract: dual grids and case tables."""

from . import case_table, dual, quads

RULES = [*quads.RULES, *dual.RULES, *case_table.RULES]
