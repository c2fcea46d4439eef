"""Writing files so that they appear whole or not at all."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nodulenet.errors import UsageError

StrPath = str | os.PathLike[str]


@contextmanager
def replacing(path: StrPath, durable: bool = False) -> Iterator[Path]:
    """Yields a name beside `path`, with its suffix, and renames it to `path` if the block succeeds.

    `durable` also waits for the disk, so that the file survives a power cut and not only a kill.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{threading.get_native_id()}-{path.name}")
    try:
        yield partial
        if durable:
            with open(partial, "rb+") as file:
                os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: StrPath, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: StrPath, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def make_output_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{path}: it cannot be the output folder ({error.strerror}). Give another -o.") from error
