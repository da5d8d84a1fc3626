"""Text that is safe to print, and the tables, lists and counts of every report."""

from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """Escape what a terminal would act on, as names in a model are anyone's text."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def columns(rows: Iterable[Sequence[object]], indent: str = "  ") -> list[str]:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells]


def listed(names: Sequence[str], most: int | None) -> str:
    more = len(names) - len(names[:most])
    return ", ".join(names[:most]) + f" and {more} more" * bool(more)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
