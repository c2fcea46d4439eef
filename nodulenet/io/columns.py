"""The names that people give to the columns of tables. A header like one of ours is understood, or else refused."""

import re
from collections.abc import Collection, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from typing import NamedTuple

_MISSPELT_FROM_SIMILARITY = 0.8
_MOST_EXTRA_LETTERS = 2
_YES_OR_NO = "(yn|yesno|01|10)?"


class _Names(NamedTuple):
    synonyms: str  # a pattern for a whole `plain_name`
    lookalikes: str  # a pattern for a part of a header, as lower-case words with spaces between


_NAMES = {
    "seriesuid": _Names("seriesinstanceuid", r"\bseries (instance )?u?id\b"),
    "patient": _Names(
        "(patient|pat|subject|participant)(id|no|nr|number)|subject|participant|pid|mrn",
        r"^(pat|patient|subject|person)s?( (name|key|code|uid|identifier))?$|\b(patient|subject) id\b",
    ),
    "split": _Names("(data|dataset)?(split|partition)", r"\b(splits?|subset)\b|^set$|^is (train|val|test)"),
    "fold": _Names("(cv|k)?fold(id|no|number|index)?", r"\bfolds?\b"),
    "partlylabelled": _Names(
        f"(is)?part(ly|ially)(labell?ed|annotated){_YES_OR_NO}", r"\bpartial\b|\b(labell?ed|annotated)\b"
    ),
    "type": _Names("noduletype", r"\b(solidity|consistency)\b"),
    "age": _Names("(patients?)?age(at(scan|ct|exam|study))?(in)?(y|yr|yrs|years)?", r"\bage\b"),
    "sex": _Names("(patients?)?(sex|gender)(mf|fm)?", r"\b(sex|gender|male|female)\b"),
    "familyhistory": _Names(
        f"(fam(ily)?(history|hist|hx)|fhx)((of)?lung(cancer|ca))?{_YES_OR_NO}", r"\b(fam|family|familial|fh|fhx)\b"
    ),
    "emphysema": _Names(f"(has)?emphysema(present|onct)?{_YES_OR_NO}", r"\bemph"),
}


@lru_cache
def plain_name(name: str) -> str:
    """A column's name as names are compared: its letters and digits, in lower case."""
    return re.sub(r"[\W_]", "", name).lower()


def own_names(titles: Sequence[str], columns: Collection[str]) -> list[str]:
    """The `plain_name` of each title, or that of the one of `columns` that it stands for and the table lacks."""
    names = list(map(plain_name, titles))
    for column in map(plain_name, columns):
        if column in _NAMES and column not in names:
            names = [column if re.fullmatch(_NAMES[column].synonyms, name) else name for name in names]
    return names


def resembles(title: str, column: str) -> bool:
    """Whether a header may mean a column, though it is no known name for it."""
    ours = plain_name(column)
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", title)).lower()
    if ours in _NAMES and re.search(_NAMES[ours].lookalikes, words):
        return True
    theirs = plain_name(title)
    is_as_long = abs(len(theirs) - len(ours)) <= _MOST_EXTRA_LETTERS
    return is_as_long and SequenceMatcher(None, theirs, ours).ratio() >= _MISSPELT_FROM_SIMILARITY
