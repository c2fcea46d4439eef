"""The scans that gave no detection. They have no folder, which would look like a result."""

from contextlib import suppress
from pathlib import Path

from nodulenet.core.errors import DataError
from nodulenet.core.output_kinds import STATE
from nodulenet.reporting.outcome import Status
from nodulenet.reporting.results.records import Attempt, Input


class Attempts:
    """By the scans' names."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / STATE / "attempts"

    def all(self) -> dict[str, Attempt]:
        """One whose own file is damaged still counts as failed."""
        attempts = {}
        for path in self.folder.glob("[!.]*.json"):
            try:
                attempt = Attempt.read(path)
            except DataError as error:
                attempt = Attempt(status=Status.FAILED, message=f"{error} Run the scan again.", input=Input(given=""))
            if attempt:
                attempts[path.stem] = attempt
        return attempts

    def note(self, name: str, attempt: Attempt) -> None:
        """In place of the last. On a full disk it is lost, and the command's own message has to do."""
        path = self.folder / f"{name}.json"
        with suppress(OSError):
            if not path.exists() or path.read_text(encoding="utf-8", errors="replace") != attempt.text():
                attempt.write(path)

    def forget_gone(self) -> None:
        """A mistyped path, or a file that was then removed, is listed only until more scans are added."""
        for name, attempt in self.all().items():
            if attempt.input.is_gone(self.root):
                self.forget(name)

    def forget(self, name: str) -> None:
        """If there is one."""
        (self.folder / f"{name}.json").unlink(missing_ok=True)
