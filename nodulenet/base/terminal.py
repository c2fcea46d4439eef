"""The terminal. Users' text is printed as it is: never as markup, and never as control codes."""

import re

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def console(stderr: bool = False) -> Console:
    plain = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not plain.is_terminal:  # A log file has no width to wrap to.
        plain.width = 500
    return plain


def say(text: str, stderr: bool = False) -> None:
    console(stderr).print(printable(text), soft_wrap=True)


def progress_bar(shown: bool = True) -> Progress:
    """Draws on stderr, and only if that is a terminal."""
    screen = console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    hidden = not (shown and screen.is_terminal)
    return Progress(*columns, console=screen, transient=True, disable=hidden, redirect_stdout=console().is_terminal)
