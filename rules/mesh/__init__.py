"""MeshTopologyExtract: dual grids, case tables and dual marching cubes."""

from . import case_table, dual, dual_marching, quads

RULES = [*quads.RULES, *dual.RULES, *case_table.RULES, *dual_marching.RULES]
