"""Making up inputs that are valid for a pair of models, and that would show a fault."""

from companionforge_rewrite.verification.making.maker import Maker

__all__ = ["Maker"]
