"""The errors that the toolkit raises on purpose. Each message names its cause."""


class CompanionforgeError(Exception):
    """The base of them all."""


class ModelError(CompanionforgeError, ValueError):
    """A model cannot be read or written."""


class SnapshotError(ModelError):
    """A snapshot is damaged, or cannot be read or written."""


class ContractError(CompanionforgeError, ValueError):
    """A `com.companionforge` node breaks its op's contract, or the op is unknown."""


class RuleError(CompanionforgeError, ValueError):
    """A rule or a rule pack cannot be found, or misbehaves."""


class CheckError(CompanionforgeError):
    """A check that the caller asked for has failed."""


class InputError(CompanionforgeError, ValueError):
    """Inputs do not fit a model, or are past the limits of one of its nodes."""


class RunError(CompanionforgeError, RuntimeError):
    """A model failed while it ran. `is_refusal` says that the input was past a node's limits."""

    def __init__(self, message: str, *, is_refusal: bool = False) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal


class RuntimeUnavailableError(CompanionforgeError, RuntimeError):
    """This installation cannot run fused models."""


class ExportError(CompanionforgeError, RuntimeError):
    """A PyTorch module cannot be exported, or its export gives other results."""


class OpsetWarning(UserWarning):
    """A model's opset is too old for any layer to be fused."""
