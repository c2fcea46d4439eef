"""Reading the documents that findings are stored in, whichever release wrote them."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nodulenet.core.errors import DataError, NewerFormatError, UsageError
from nodulenet.core.output_kinds import CASE_RECORD, DERIVED_RECORD, HIDDEN_FINDINGS, STATE, file_of
from nodulenet.core.scan import Grid

SCHEMA_VERSION = 1
GRID_KEYS = ("size", "spacing_mm", "origin_mm", "axes")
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
    return Grid.of_ras_affine(image.affine, image.shape)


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


def completed_document(document: dict[str, Any], folder: Path) -> tuple[dict[str, Any], np.ndarray | None]:
    """A document with its grid, and the instance labels if it has no masks. Version 0.1 kept both in `mask.nii.gz`."""
    if document["schema_version"] > SCHEMA_VERSION:
        raise NewerFormatError(f"{folder}: it has the newer format {document['schema_version']}. Upgrade nodulenet.")
    mask_file = folder / file_of("mask")
    if "size" not in document["input"]:
        document = document | {"input": document["input"] | geometry_of(_grid_of_mask(mask_file))}
    lacks_masks = any("mask" not in record for record in document["nodules"])
    labels = _labels(mask_file) if lacks_masks and mask_file.exists() else None
    if labels is not None and list(labels.shape[::-1]) != list(document["input"]["size"]):
        raise ValueError(f"{mask_file.name} is of another scan")
    return document, labels


def _document_of_version_0_3(folder: Path, record: dict[str, Any]) -> dict[str, Any]:
    """Without `nodules.json`, it kept the detection in one file, and the categories and changes in another."""
    document = json.loads((folder / STATE / f"detection-{record['current']}.json").read_bytes())["findings"]
    document["input"] |= {"id": folder.absolute().name, "path": record["input"]["given"]}
    if not (folder / DERIVED_RECORD).exists():
        return document
    concluded = json.loads((folder / DERIVED_RECORD).read_bytes())["found"]["values"]
    by_id = {nodule["id"]: nodule for nodule in concluded["nodules"]}
    nodules = [nodule | by_id.get(nodule["id"], {}) for nodule in document["nodules"]]
    return document | {"nodules": nodules, "assessment": concluded["assessment"]}


def stored_document(folder: Path) -> dict[str, Any]:
    """What `nodules.json` says in a scan's result folder, or would say had it been asked for."""
    for name in (file_of("json"), HIDDEN_FINDINGS):
        if (folder / name).exists():
            return json.loads((folder / name).read_bytes())
    document = None
    if (folder / CASE_RECORD).exists():
        record = json.loads((folder / CASE_RECORD).read_bytes())
        if record["version"] == 1:
            document = document_in_old_record(record, folder.absolute().name)
        elif record["current"]:
            document = _document_of_version_0_3(folder, record)
    if document is None:
        raise DataError(f"{folder}: it holds no finished result. Give a scan's own folder among the results.")
    return document


def _labels_on(grid: Grid, path: Path) -> np.ndarray:
    return grid.from_axial(_grid_of_mask(path).to_axial(_labels(path)))


def stored_lungs(folder: Path, grid: Grid) -> Any:
    """A function that reads the lungs' mask, for `Findings.lung_mask`; None if there is none."""
    path = folder / file_of("lungs")
    return partial(_labels_on, grid, path) if path.exists() else None


def geometry_of(grid: Grid) -> dict[str, Any]:
    """A grid as `nodules.json` has it, ordered x, y, z."""
    values = (list(grid.shape[::-1]), grid.spacing[::-1].tolist(), grid.origin.tolist(), grid.axes[::-1].tolist())
    return dict(zip(GRID_KEYS, values))
