"""How rows are found: the analyses of index math that the families of rules share."""

from . import searches

RULES = searches.RULES
