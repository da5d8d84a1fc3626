"""Text that is safe to print."""


def printable(text: str) -> str:
    """Escape what a terminal would act on, as names in a model are anyone's text."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
