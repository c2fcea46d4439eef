"""The one test of freshness: each output is listed with the digest of what it was made from."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from nodulenet.core.manifest import Manifest
from nodulenet.core.records import StoredFields, digest_of_bytes
from nodulenet.reporting.outputs import WriteResult


class FileMark(StoredFields):
    """A file as it was written, by which damage shows."""

    size: int
    modified_ns: int
    digest: str

    @classmethod
    def of(cls, path: Path) -> "FileMark":
        """As it is now."""
        state = path.stat()
        return cls(size=state.st_size, modified_ns=state.st_mtime_ns, digest=digest_of_bytes(path.read_bytes()))

    def fits(self, path: Path) -> bool:
        """Only a file whose time has changed, as by a copy, is read."""
        try:
            state = path.stat()
            is_untouched = state.st_mtime_ns == self.modified_ns
            return state.st_size == self.size and (is_untouched or digest_of_bytes(path.read_bytes()) == self.digest)
        except OSError:
            return False


class OutputRecord(StoredFields):
    """One kind of output in one folder."""

    made_from: str
    files: dict[str, FileMark]  # by their paths in that folder
    note: str | None = None

    def is_intact(self, folder: Path) -> bool:
        """Whether its files are as they were written."""
        return all(mark.fits(folder / name) for name, mark in self.files.items())


class Outputs:
    """Brings one folder's outputs up to date. Those that it is not asked for are removed by `finish`."""

    def __init__(self, manifest: Manifest, before: Mapping[str, OutputRecord]) -> None:
        self.manifest = manifest
        self.folder = manifest.folder
        self.before = before
        self.now: dict[str, OutputRecord] = {}
        self.problems: list[str] = []

    def keep(self, kind: str, made_from: str) -> WriteResult | None:
        """If the output is there and fresh, what came of writing it."""
        output = self.before.get(kind)
        if output is None or output.made_from != made_from or not output.is_intact(self.folder):
            return None
        self.now[kind] = output
        return WriteResult(note=output.note)

    def note_written(self, kind: str, made_from: str, files: Sequence[str], writing: WriteResult) -> None:
        """Lists those of `files` that exist. An output that had a problem is not listed, and so is tried again."""
        if writing.problem:
            self.problems.append(writing.problem)
            return
        marks = {name: FileMark.of(self.folder / name) for name in self.manifest.names() if name in files}
        self.now[kind] = OutputRecord(made_from=made_from, files=marks, note=writing.note)

    def text(self, file: str, made_from: str, make: Callable[[], str]) -> None:
        """Writes a text file, unless it is fresh. One that cannot be written is removed, and never left stale."""
        if self.keep(file, made_from):
            return
        writing = WriteResult()
        try:
            self.manifest.write_text(file, make())
        except OSError as error:
            writing = WriteResult(problem=f"{self.folder / file} could not be written ({error.strerror}).")
            self.remove([file])
        self.note_written(file, made_from, [file], writing)

    def remove(self, files: Sequence[str]) -> None:
        """Those that we wrote."""
        for name in (name for name in self.manifest.names() if name in files):
            try:
                self.manifest.remove(name)
            except OSError as error:
                self.problems.append(
                    f"{self.folder / name} is out of date, and could not be removed ({error.strerror})."
                )

    def finish(self, every_file: Sequence[str]) -> dict[str, OutputRecord]:
        """Removes whatever of `every_file` is no output now, and returns the new list."""
        wanted = {name for output in self.now.values() for name in output.files}
        self.remove([name for name in every_file if name not in wanted])
        return self.now
