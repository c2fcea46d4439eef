"""Reading what a scan's result folder says, whichever release wrote it and whichever outputs were asked for."""

import json
from pathlib import Path
from typing import Any

from nodulenet.base.errors import DataError
from nodulenet.core.output_kinds import MARKER, file_of

SCHEMA_VERSION = 1
MARKER_VERSION = 1


def is_result(folder: Path) -> bool:
    return (folder / file_of("json")).exists() or (folder / MARKER).exists()


def read_marker(folder: Path) -> dict[str, Any]:
    """Empty if there is none that can be trusted."""
    try:
        marker = json.loads((folder / MARKER).read_bytes())
    except (OSError, ValueError):
        return {}
    return marker if isinstance(marker, dict) and marker.get("version") == MARKER_VERSION else {}


def _from_bare_marker(marker: dict[str, Any], name: str) -> dict[str, Any]:
    """The first release's marker has no grid, and keeps warnings and notes in one list."""
    version, model, options, _ = json.loads(marker["settings"])
    return {
        "schema_version": SCHEMA_VERSION,
        "package_version": version,
        "model_sha256": model,
        "threshold": options["threshold"],
        "input": {"id": name, "path": marker["input"][0]},
        "warnings": marker["outcome"]["messages"],
        "notes": [],
        "nodules": marker["outcome"]["nodules"],
    }


def read_document(folder: Path) -> dict[str, Any]:
    """The content of `nodules.json`, or of the marker's copy where that file was not asked for."""
    path = folder / file_of("json")
    try:
        if path.exists():
            document = json.loads(path.read_bytes())
        elif "result" in (marker := read_marker(folder)):
            document = marker["result"]
        elif "outcome" in marker:
            document = _from_bare_marker(marker, folder.name)
        else:
            raise DataError(f"{folder}: it holds no finished result. Give a scan's own folder among the results.")
        if document["schema_version"] > SCHEMA_VERSION:
            raise DataError(f"{path}: it has the newer format {document['schema_version']}. Upgrade nodulenet.")
    except OSError as error:
        raise DataError(f"{path}: it cannot be read ({error.strerror}).") from error
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(folder, error) from error
    return document


def damaged(folder: Path, error: Exception) -> DataError:
    return DataError(f"{folder}: its result is damaged ({type(error).__name__}: {error}). Run the scan again.")
