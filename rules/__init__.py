"""The built-in rules. They use the library's public API alone, like any other rule pack."""

from companionforge_rewrite import RulePack

from . import attention, canonicalise, combine, conv, lookup, mesh, resample, tidy

PACK = RulePack(
    [
        *canonicalise.RULES,
        *lookup.RULES,
        *conv.RULES,
        *attention.RULES,
        *resample.RULES,
        *mesh.RULES,
        *tidy.RULES,
        *combine.RULES,
    ]
)
