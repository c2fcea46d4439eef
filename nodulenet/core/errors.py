"""Expected failures. Each message names the file, the cause and what to do."""

import re

_MOST_LISTED = 10


class NoduleNetError(Exception):
    """The base of every expected failure; commands print it and exit with `exit_status`."""

    exit_status = 1

    def __init__(self, message: str = "", flags: str = "") -> None:
        """`flags` name what on the command line would help. A command shows them; a message never does."""
        super().__init__(message)
        self.flags = flags


class UsageError(NoduleNetError):
    """Wrong arguments or settings."""

    exit_status = 2


class ScanError(NoduleNetError):
    """A scan that cannot be read, or not safely."""


class DataError(NoduleNetError):
    """A table or a data set that cannot be used."""


class NewerFormatError(DataError):
    """A file that a later release wrote. It must be left as it is."""


class ModelError(NoduleNetError):
    """A model file or checkpoint that cannot be used."""


def listing(names: list[str]) -> str:
    """Names for a message: the first ten, and how many more."""
    first = ", ".join(names[:_MOST_LISTED])
    return f"{first} and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else first


def quoted(text: object) -> str:
    """Text from a user's files, for a warning or a note. These marks keep it apart from our own words."""
    return "«" + re.sub("[«»]", '"', str(text)) + "»"


def own_words(message: str) -> str:
    """A message without what it quotes, which may name a patient."""
    return re.sub("«[^»]*»", "«…»", message)
