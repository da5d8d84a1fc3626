"""The built-in rules. They use the library's public API alone, like any other rule pack."""

from companionforge_rewrite import RulePack

from . import attention, canonicalise, conv, tidy

PACK = RulePack([*canonicalise.RULES, *conv.RULES, *attention.RULES, *tidy.RULES])
