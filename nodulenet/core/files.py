"""Writing files so that they appear whole or not at all."""

import json
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any

from nodulenet.core.errors import UsageError

StrPath = str | os.PathLike[str]
_PARTIAL_PREFIX = ".nodulenet-partial-"
_LOCK_WAIT_SECONDS = 0.2


def sync_folder(folder: Path) -> None:
    """A new name survives a power cut only once its folder is on the disk too. Windows has no such call."""
    if os.name == "posix":
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


@contextmanager
def partial_path(path: Path) -> Iterator[Path]:
    """Yields a temporary name beside `path`, with its suffix. Whatever is left there is removed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{_PARTIAL_PREFIX}{threading.get_native_id()}-{path.name}")
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)


def publish(partial: Path, path: Path, durable: bool) -> None:
    """Renames `partial` to `path`. `durable` also waits for the disk, so that the file survives a power cut."""
    if durable:
        with open(partial, "rb+") as file:
            os.fsync(file.fileno())
    os.replace(partial, path)
    if durable:
        sync_folder(path.parent)


def leftover_partials(folder: Path) -> list[Path]:
    """The temporary files in a folder. Under its lock, they are those of writes that a kill cut short."""
    return list(folder.glob(f"{_PARTIAL_PREFIX}*"))


@contextmanager
def replacing(path: StrPath, durable: bool = False) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block succeeds.

    This is for our hidden files, and for a file that the user has named. All other outputs go through a `Manifest`.
    """
    with partial_path(Path(path)) as partial:
        yield partial
        publish(partial, Path(path), durable)


def write_text(path: StrPath, text: str, durable: bool = False) -> None:
    """In UTF-8, whole or not at all."""
    with replacing(path, durable) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def plain(value: Any) -> Any:
    """For `json.dumps`: dates as text, and numpy's numbers, which edited findings may hold, as Python's."""
    return value.isoformat() if isinstance(value, date) else value.tolist()


def json_text(content: Any) -> str:
    """JSON for people to read too."""
    return json.dumps(content, indent=2, allow_nan=False, default=plain) + "\n"


def write_json(path: StrPath, content: Any) -> None:
    """Indented, whole or not at all."""
    write_text(path, json_text(content))


def make_output_folder(path: Path) -> None:
    """Also tries it, so that a read-only folder is noticed before any work is done."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UsageError(
            f"{path}: it cannot be the output folder ({error.strerror}). Choose another path.", "-o"
        ) from error


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other commands from writing to an output folder. The system lifts the lock when its process dies."""
    from filelock import FileLock, Timeout

    make_output_folder(folder)
    try:
        with FileLock(folder / ".nodulenet.lock", timeout=_LOCK_WAIT_SECONDS):
            yield
    except Timeout as error:
        raise UsageError(
            f"{folder}: another command is writing to it. Wait for that, or choose another folder.", "-o"
        ) from error
