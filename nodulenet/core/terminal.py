"""The terminal. Users' text is printed as it is: never as markup, and never as control codes."""

import re

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LOG_WIDTH_COLUMNS = 500


def _escaped(match: re.Match[str]) -> str:
    return ascii(match.group()).strip("'")


def printable(text: str) -> str:
    """The text with escapes in place of control codes, marks that reorder it, and bytes that were not UTF-8."""
    return _CONTROL.sub(_escaped, text)


def console(stderr: bool = False) -> Console:
    """A console on stdout or stderr that reads nothing as markup or emoji, and highlights nothing."""
    plain = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not plain.is_terminal:  # A log file has no width to wrap to.
        plain.width = _LOG_WIDTH_COLUMNS
    return plain


def say(text: str, stderr: bool = False) -> None:
    """Prints the text made `printable`, and does not wrap it."""
    console(stderr).print(printable(text), soft_wrap=True)


def progress_bar(shown: bool = True) -> Progress:
    """A bar that draws on stderr, and only if that is a terminal."""
    screen = console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    hidden = not (shown and screen.is_terminal)
    return Progress(*columns, console=screen, transient=True, disable=hidden, redirect_stdout=console().is_terminal)
