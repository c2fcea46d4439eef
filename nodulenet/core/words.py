"""Closed sets of words, and small pieces of wording."""

from collections.abc import Sequence
from enum import Enum


class StrEnum(str, Enum):
    """A member of a closed set, which prints, compares and is stored as its text."""

    def __str__(self) -> str:
        return str(self.value)


def counted(count: int, noun: str) -> str:
    """A number with its noun.

    >>> counted(1, "nodule"), counted(2, "nodule")
    ('1 nodule', '2 nodules')
    """
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def joined(parts: Sequence[str]) -> str:
    """A list as a sentence has it.

    >>> joined(["a", "b", "c"])
    'a, b and c'
    """
    if len(parts) < 2:
        return "".join(parts)
    return f"{', '.join(parts[:-1])} and {parts[-1]}"


def signed(value: float, digits: int = 0) -> str:
    """A change with its sign. What rounds to nothing has none.

    >>> signed(3.2), signed(-0.4)
    ('+3', '0')
    """
    if round(value, digits) == 0:
        return f"{0:.{digits}f}"
    return f"{value:+.{digits}f}"
