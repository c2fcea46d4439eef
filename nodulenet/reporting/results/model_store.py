"""A results folder's copies of the models that it has used, so that no result depends on a path."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from nodulenet.core.errors import DataError
from nodulenet.core.files import replacing
from nodulenet.core.output_kinds import STATE
from nodulenet.core.records import VersionedFile
from nodulenet.io.model_header import BUNDLED, cases_seen_by

if TYPE_CHECKING:
    from nodulenet.inference.detector import Detector


class _EnsembleRecord(VersionedFile):
    version: int = 1
    members: tuple[str, ...]  # the SHA-256 of each


def _has_digest(path: Path, sha256: str) -> bool:
    with suppress(OSError):
        return hashlib.sha256(path.read_bytes()).hexdigest() == sha256
    return False


class ModelStore:
    """Models are named by the `model_sha256` of their results."""

    def __init__(self, root: Path) -> None:
        self.folder = root / STATE / "models"
        self._added: set[str] = set()

    def _copy(self, sha256: str) -> Path:
        return self.folder / f"{sha256}.safetensors"

    def add(self, detector: "Detector") -> None:
        """Stores a detector's model, or an ensemble's members, unless they are there."""
        name = detector.model.sha256
        if name in self._added:
            return
        models = detector.stored_models()
        for model in models:
            if not _has_digest(self._copy(model.sha256), model.sha256):
                with replacing(self._copy(model.sha256), durable=True) as partial:
                    partial.write_bytes(model.content)
        members = tuple(model.sha256 for model in models)
        if members != (name,) and self._members(name) != members:
            _EnsembleRecord(members=members).write(self.folder / f"{name}.json", durable=True)
        self._added.add(name)

    def _members(self, sha256: str) -> tuple[str, ...]:
        with suppress(DataError):
            if ensemble := _EnsembleRecord.read(self.folder / f"{sha256}.json"):
                return ensemble.members
        return (sha256,)

    def files(self, sha256: str, *places: str | Path | None) -> list[Path]:
        """A model's file, or those of an ensemble's members; none unless all are found.

        Releases before 0.4 kept no copies, so the bundled file and other `places` count too if they are identical.
        """
        members = self._members(sha256)
        others = [*map(Path, filter(None, places)), BUNDLED]
        found = [next((p for p in (self._copy(each), *others) if _has_digest(p, each)), None) for each in members]
        return [path for path in found if path] if all(found) else []

    def cases_seen(self, sha256: str, *places: str | Path | None) -> set[str]:
        """The `reference` of each scan that a model, or any member of an ensemble, has learnt from."""
        return {reference for path in self.files(sha256, *places) for reference in cases_seen_by(path)}
