"""Reading findings that are stored outside a detection: `nodules.json` of any release, and a version 1 record."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nodulenet.base.errors import DataError, NewerFormatError, UsageError
from nodulenet.core.findings import SCHEMA_VERSION, Findings, geometry_of
from nodulenet.core.output_kinds import file_of
from nodulenet.core.scan import RAS_TO_LPS, Grid

NO_GRID = Grid((0, 0, 0), np.zeros(3), np.eye(3)[::-1])  # of a first release's result with neither JSON nor a mask
_SIGNS_OF_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, UsageError, OSError, EOFError, zlib.error)


@contextmanager
def naming_damage(folder: Path) -> Iterator[None]:
    """Turns whatever broken content leads to into one message."""
    try:
        yield
    except _SIGNS_OF_DAMAGE as error:
        cause = f"{type(error).__name__}: {error}"
        raise DataError(f"{folder}: its result is damaged ({cause}). Run the scan again.") from error


def _nifti(path: Path) -> Any:
    import nibabel

    try:
        return nibabel.load(path)
    except nibabel.filebasedimages.ImageFileError as error:
        raise ValueError(error) from error


def _labels(path: Path) -> np.ndarray:
    return np.asarray(_nifti(path).dataobj).T


def _grid_of_mask(path: Path) -> Grid:
    if not path.exists():
        return NO_GRID
    image = _nifti(path)
    columns = image.affine[:3] * RAS_TO_LPS[:, None]
    return Grid(image.shape[::-1], columns[:, 3], columns[:, 2::-1].T)


def document_in_old_record(record: dict[str, Any], name: str) -> dict[str, Any] | None:
    """The findings that a version 1 record held where `nodules.json` was not asked for."""
    if "outcome" not in record:
        return record.get("result")
    # The first release's have no grid, and keep warnings and notes in one list.
    package_version, model, options, _ = json.loads(record["settings"])
    return {
        "schema_version": SCHEMA_VERSION,
        "package_version": package_version,
        "model_sha256": model,
        "threshold": options["threshold"],
        "input": {"id": name, "path": record["input"][0]},
        "warnings": record["outcome"]["messages"],
        "notes": [],
        "nodules": record["outcome"]["nodules"],
    }


def findings_in(document: dict[str, Any], folder: Path) -> Findings:
    """What a document lacks, as the first release's does, comes from the masks beside it."""
    mask_file = folder / file_of("mask")
    with naming_damage(folder):
        if document["schema_version"] > SCHEMA_VERSION:
            raise NewerFormatError(
                f"{folder}: it has the newer format {document['schema_version']}. Upgrade nodulenet."
            )
        if "size" not in document["input"]:
            document = document | {"input": document["input"] | geometry_of(_grid_of_mask(mask_file))}
        lacks_masks = any("mask" not in record for record in document["nodules"])
        labels = _labels(mask_file) if lacks_masks and mask_file.exists() else None
        findings = Findings.from_document(document, labels)
        if labels is not None and labels.shape != findings.grid.shape:
            raise ValueError(f"{mask_file.name} is of another scan")
    return findings


def stored_lungs(folder: Path) -> Any:
    """A function that reads the lungs' mask, for `Findings.lung_mask`; None if there is none."""
    path = folder / file_of("lungs")
    return partial(_labels, path) if path.exists() else None
