"""What a model holds and needs, and what the toolkit offers. See docs/inspect.md.

- `survey`: a copy of the model with each value's type and shape
- `ranges`, `extents`, `memory`: how large its sizes may be, and the peak that follows
- `findings`, `onnxruntime_target`, `tensorrt_target`: what a runtime cannot run
- `races`: the scatters that onnxruntime gets wrong
- `summary`, `text`: all that as data, and for a terminal
- `listings`: our ops and rules
"""

from companionforge_rewrite.inspection.listings import list_ops, list_rules
from companionforge_rewrite.inspection.summary import Inspection, inspect

__all__ = ["Inspection", "inspect", "list_ops", "list_rules"]
