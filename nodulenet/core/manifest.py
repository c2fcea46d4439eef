"""The record of the files that nodulenet wrote into a folder. No other file is ever removed or replaced."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from nodulenet.core.errors import DataError, NewerFormatError, UsageError, listing
from nodulenet.core.files import StrPath, partial_path, publish, write_text
from nodulenet.core.records import StoredFields, VersionedFile, digest_of_bytes

MANIFEST = ".nodulenet-files.json"
EARLIER_RELEASE = ".nodulenet/earlier-release"
# For the files that an earlier release wrote: the digest of each, or None where that release recorded none.
EarlierFiles = Mapping[str, str | None]
_logger = logging.getLogger(__name__)


class _Entry(StoredFields):
    # A write is recorded before it happens, so both the old and the new content count as ours.
    digests: tuple[str, ...]
    is_unverified: bool = False  # An earlier release wrote it, and a user may have edited it since.


class _Entries(VersionedFile):
    version: int = 1
    files: dict[str, _Entry]


def _digest(path: Path) -> str | None:
    """None for anything but a regular file that can be read. We write no links."""
    with suppress(OSError):
        return digest_of_bytes(path.read_bytes()) if path.is_file() and not path.is_symlink() else None
    return None


def _free_name(path: Path, infix: str) -> Path:
    stem, dot, suffixes = path.name.partition(".")
    infixes = (infix if number == 1 else f"{infix}-{number}" for number in count(1))
    candidates = (path.with_name(f"{stem}{each}{dot}{suffixes}") for each in infixes)
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def check_not_inputs(outputs: Iterable[Path], inputs: Iterable[StrPath | None]) -> None:
    """Raises `UsageError` if writing one of `outputs` would replace one of `inputs`."""
    existing = {os.path.realpath(path): path for path in outputs if path.exists()}
    real_inputs = {os.path.realpath(path) for path in inputs if path} if existing else set()
    if both := [str(path) for real, path in existing.items() if real in real_inputs]:
        raise UsageError(f"{listing(both)}: this input would be replaced. Use a copy of it, or another output.", "-o")


class Manifest:
    """Writes and removes the files of one output folder, by their paths within it.

    A file is ours only if the manifest lists it with its present content. Any other file that is in the way is
    renamed, as `mask.nii.gz` to `mask.kept.nii.gz`, and a warning is logged. Commands call `check_free` before
    they do any work, so that this happens only to outputs that a user has edited.

    Args:
        folder: The output folder, which need not exist yet.
        earlier_files: Identifies the files of an earlier release. It is called only if there is no manifest.
    """

    def __init__(self, folder: Path, earlier_files: Callable[[], EarlierFiles] = dict) -> None:
        self.folder = folder
        self._earlier_files = earlier_files
        self._has_reported_backup = False

    def _read(self) -> dict[str, _Entry]:
        try:
            if stored := _Entries.read(self.folder / MANIFEST):
                return dict(stored.files)
        except NewerFormatError:
            raise
        except DataError:  # A damaged manifest proves nothing, like a missing one.
            pass
        entries = {}
        for name, recorded in self._earlier_files().items():
            if digest := recorded or _digest(self.folder / name):
                entries[name] = _Entry(digests=(digest,), is_unverified=recorded is None)
        return entries

    def _record(self, name: str, entry: _Entry | None, durable: bool = False) -> None:
        before = self._read()
        files = {key: value for key, value in (before | {name: entry}).items() if value}
        if files != before or not (self.folder / MANIFEST).exists():
            _Entries(files=files).write(self.folder / MANIFEST, durable)

    def save(self) -> None:
        """Stores what is known of an earlier release's files, before the records that identify them change."""
        if not (self.folder / MANIFEST).exists():
            _Entries(files=self._read()).write(self.folder / MANIFEST)

    def names(self) -> list[str]:
        """The files that we wrote and that still exist, edited or not."""
        return [name for name in self._read() if (self.folder / name).is_file()]

    def check_free(self, names: Iterable[str], inputs: Iterable[StrPath | None] = ()) -> None:
        """Raises `UsageError` if any of `names` is one of `inputs`, or is taken by a file that we did not write."""
        paths = {name: self.folder / name for name in names}
        check_not_inputs(paths.values(), inputs)
        entries = self._read()
        taken = [name for name, path in paths.items() if os.path.lexists(path) and name not in entries]
        parents = {parent for name in paths for parent in Path(name).parents[:-1]}
        taken += sorted(str(parent) for parent in parents if (self.folder / parent).is_file())
        if taken:
            raise UsageError(
                f"{self.folder}: nodulenet did not write {listing(taken)}, and replaces only its own files. "
                "Move yours elsewhere, or choose another folder.",
                "-o",
            )

    def _make_room(self, name: str, entry: _Entry | None, digest: str | None) -> None:
        """Moves the file away unless it is provably ours. `digest` is that of its present content."""
        path = self.folder / name
        self.save()
        if entry is None or digest not in entry.digests:
            kept = _free_name(path, ".kept")
            path.rename(kept)
            _logger.warning(f"{path} differs from what nodulenet wrote, so your version is kept as {kept.name}.")
        elif entry.is_unverified:
            backup = _free_name(self.folder / EARLIER_RELEASE / name, "")
            backup.parent.mkdir(parents=True, exist_ok=True)
            path.rename(backup)
            if not self._has_reported_backup:
                _logger.warning(f"Files of an earlier release are kept in {self.folder / EARLIER_RELEASE}.")
            self._has_reported_backup = True

    @contextmanager
    def writing(self, name: str, durable: bool = False) -> Iterator[Path]:
        """Yields a temporary path, which becomes `name` if the block succeeds. If nothing is there, `name` is removed.

        `durable` also waits for the disk, so that the file survives a power cut.
        """
        path = self.folder / name
        with partial_path(path) as partial:
            yield partial
            new = _digest(partial)
            if new is None:
                self.remove(name)
                return
            old = _digest(path)
            if old != new and (path.is_file() or path.is_symlink()):
                self._make_room(name, self._read().get(name), old)
            digests = (old, new) if old and old != new and path.exists() else (new,)
            self._record(name, _Entry(digests=digests), durable)
            publish(partial, path, durable)

    def write_text(self, name: str, text: str) -> None:
        """Writes a file in UTF-8."""
        with self.writing(name) as partial:
            write_text(partial, text)

    def append_text(self, name: str, text: str) -> None:
        """Appends in place, so that `tail -f` can follow the file."""
        path = self.folder / name
        entry = self._read().get(name)
        content = path.read_bytes() if path.exists() else b""
        if not content or (entry and digest_of_bytes(content) in entry.digests):
            self._record(name, _Entry(digests=(digest_of_bytes(content), digest_of_bytes(content + text.encode()))))
        with open(path, "ab") as file:
            file.write(text.encode())

    def add(self, name: str) -> None:
        """Records a file that another library has just created for us."""
        self._record(name, _Entry(digests=(digest_of_bytes((self.folder / name).read_bytes()),)))

    def disown(self, name: str) -> None:
        """Treats one of our files as the user's from now on, as when it is given as an input."""
        self._record(name, _Entry(digests=()))

    def remove(self, name: str) -> None:
        """Removes a file of ours, and the folders that this empties. A file that we never wrote stays."""
        entry = self._read().get(name)
        if entry is None:
            return
        path = self.folder / name
        if path.is_file():
            self._make_room(name, entry, _digest(path))
            path.unlink(missing_ok=True)
        with suppress(OSError):  # On a full disk the entry stays, which is harmless.
            self._record(name, None)
            for parent in Path(name).parents[:-1]:
                (self.folder / parent).rmdir()

    def remove_folder(self) -> None:
        """Removes all our files, and then the folder if it holds no others."""
        if not (names := self.names()) and not (self.folder / MANIFEST).exists():
            return
        for name in names:
            self.remove(name)
        (self.folder / MANIFEST).unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()
