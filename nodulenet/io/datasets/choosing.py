"""Which of a file's labels are lesions."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from nodulenet.core.errors import DataError

_LESION_WORDS = re.compile(r"nodul|tumou?r|mass|lesion|cancer|neoplas|carcinoma|metasta|gtv", re.IGNORECASE)
_DEFAULT_NAME = re.compile(r"^Segment[_ ]\d+$")  # 3D Slicer's, which says no more than a value does
_MOST_NAMED = 60
HOW_TO_CHOOSE = "--labels, or data.labels in a config"


class AmbiguousError(DataError):
    """Labels of which only the user can say which are lesions."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} Say which are the lesions, by a pattern of their names or values.", HOW_TO_CHOOSE)


class Label(NamedTuple):
    """A mask's value, a segment or a structure."""

    value: int
    name: str = ""

    def __str__(self) -> str:
        return f"{self.value} '{self.name}'" if self.name else str(self.value)

    def fits(self, pattern: str) -> bool:
        """A value must fit whole. A name need only hold it, in any letter case; but `2` does not choose `Lung 2`."""
        is_for_names = any(letter.isalpha() for letter in re.sub(r"\\.", "", pattern))
        fits_name = is_for_names and any(
            re.search(pattern, name, re.IGNORECASE) for name in (self.name, *self.name.split(" / "))
        )
        return bool(re.fullmatch(pattern, str(self.value)) or fits_name)


def in_words(labels: Sequence[Label]) -> str:
    """For a message."""
    distinct = [str(label) for label in dict.fromkeys(labels)]
    rest = f" and {len(distinct) - _MOST_NAMED} more" if len(distinct) > _MOST_NAMED else ""
    return ", ".join(distinct[:_MOST_NAMED]) + rest


def chosen(labels: Sequence[Label], pattern: str | None, source: object) -> list[Label]:
    """Those that fit the pattern. With none, all: if there is but one kind, or if each is named as a lesion."""
    if pattern is not None:
        return [label for label in labels if label.fits(pattern)]
    kinds = {_DEFAULT_NAME.sub("", label.name) for label in labels}
    if len(kinds) > 1 and not all(_LESION_WORDS.search(label.name) for label in labels):
        raise AmbiguousError(f"{source}: it labels {in_words(labels)}.")
    return list(labels)
