"""Stored records: typed, named and versioned JSON; and the digests that say what a thing was made from."""

import hashlib
import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from nodulenet.core.errors import DataError, NewerFormatError
from nodulenet.core.files import plain, write_text

_DIGEST_LETTERS = 24
SomeFile = TypeVar("SomeFile", bound="VersionedFile")


class StoredFields(BaseModel):
    """A piece of a stored record."""

    model_config = ConfigDict(
        frozen=True, defer_build=True, extra="forbid", protected_namespaces=(), populate_by_name=True
    )

    def but(self, **changes: Any) -> Any:
        """A copy with other values for some fields."""
        return self.model_copy(update=changes)


class VersionedFile(StoredFields):
    """The whole content of a file. A subclass gives its `version` a default, which is the newest that it reads."""

    version: int

    @classmethod
    def upgraded(cls, content: dict[str, Any]) -> dict[str, Any]:
        """The content of an older version, as that of today's."""
        raise ValueError(f"there is no version {content['version']}")

    @classmethod
    def parse(cls: type[SomeFile], stored: bytes, path: Path) -> SomeFile:
        """The record in a file's bytes. Raises `DataError`, which names the file, if they hold none."""
        newest = cls.model_fields["version"].default
        try:
            content = json.loads(stored)
            if content["version"] > newest:
                raise NewerFormatError(f"{path}: it has the newer format {content['version']}. Upgrade nodulenet.")
            return cls.model_validate(content if content["version"] == newest else cls.upgraded(content))
        except (ValueError, LookupError, TypeError) as error:
            cause = "a field is missing or wrong" if isinstance(error, ValidationError) else repr(error)
            raise DataError(f"{path}: it is damaged, and cannot be read ({cause}).") from error

    @classmethod
    def read(cls: type[SomeFile], path: Path) -> SomeFile | None:
        """The record in a file, or None if there is no file."""
        try:
            return cls.parse(path.read_bytes(), path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise DataError(f"{path}: it cannot be read ({error.strerror}).") from error

    def text(self) -> str:
        """Its JSON, in ASCII, since a path may hold bytes that are not Unicode."""
        return json.dumps(self.model_dump(by_alias=True), allow_nan=False, default=plain)

    def write(self, path: Path, durable: bool = False) -> None:
        """Stores it whole or not at all."""
        write_text(path, self.text(), durable)


def digest_of(*parts: object) -> str:
    """A short name that is the same for the same JSON values."""
    return digest_of_bytes(json.dumps(parts, default=plain).encode())


def digest_of_bytes(content: bytes) -> str:
    """A short name that is the same for the same bytes."""
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LETTERS]
