"""One spelling per primitive, so that the analyses need to understand only that one."""

from . import attention, contrib, division, primitives, repeats, runs, scatters

RULES = [
    *primitives.RULES,
    *contrib.RULES,
    *division.RULES,
    *attention.RULES,
    *repeats.RULES,
    *runs.RULES,
    *scatters.RULES,
]
