"""The manifests of result folders, including the files that releases without manifests wrote there."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from nodulenet.core.about import NOTICE
from nodulenet.core.manifest import EarlierFiles, Manifest
from nodulenet.core.output_kinds import (
    CASE_RECORD,
    DERIVED_RECORD,
    ERROR_FILES,
    EVALUATION_FILES,
    EVALUATION_JSON,
    FOLLOWUP_CSV,
    FOLLOWUP_FILES,
    FROC_PLOT,
    LESION_TABLE,
    PREDICTIONS,
    RESULT_FILES,
    REVIEWED,
    STATUS,
    TABLES,
    file_of,
)

# What each of our files contains, by the end of its name. A compressed mask has no such text.
_SIGNATURES = {
    PREDICTIONS: b"seriesuid,coordX,coordY,coordZ,probability,diameter_mm,label",
    STATUS: b"seriesuid,status,nodules,input,messages",
    FOLLOWUP_CSV: b"track,seriesuid,date,label",
    EVALUATION_JSON: b"marks_on_excluded",
    LESION_TABLE: b"seriesuid,outcome,coordX",
    FROC_PLOT: b"Matplotlib",
    ".dcm": b"nodulenet",
    ".mrk.json": b"markups-schema",
    ".nii.gz": b"",
    "": NOTICE.encode(),
}


def _in_our_format(folder: Path, names: Iterable[str]) -> EarlierFiles:
    found = []
    for name in names:
        signature = next(text for ending, text in _SIGNATURES.items() if name.endswith(ending))
        with suppress(OSError):
            if signature in (folder / name).read_bytes():
                found.append(name)
    return dict.fromkeys(found)


def _recorded(folder: Path, key: str) -> EarlierFiles:
    """Version 0.3 recorded its outputs' digests to tell whether they were up to date."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        outputs = json.loads((folder / DERIVED_RECORD).read_bytes())[key].values()
        return {name: mark["digest"] for output in outputs for name, mark in output["files"].items()}
    return {}


def _unrecorded_case_files(folder: Path) -> EarlierFiles:
    is_ours = (folder / CASE_RECORD).exists() or _in_our_format(folder, [file_of("json"), file_of("html"), PREDICTIONS])
    return _in_our_format(folder, (*RESULT_FILES, *FOLLOWUP_FILES, PREDICTIONS)) if is_ours else {}


def _unrecorded_tables(root: Path) -> EarlierFiles:
    names = (*TABLES, *FOLLOWUP_FILES, *(f"{REVIEWED}/{name}" for name in TABLES))
    return _in_our_format(root, names) if _in_our_format(root, [STATUS, f"{REVIEWED}/{STATUS}"]) else {}


def _unrecorded_evaluation(folder: Path) -> EarlierFiles:
    is_ours = _in_our_format(folder, [EVALUATION_JSON])
    return _in_our_format(folder, (*EVALUATION_FILES, *ERROR_FILES)) if is_ours else {}


def case_manifest(folder: Path) -> Manifest:
    """The manifest of one scan's folder."""
    return Manifest(folder, lambda: _recorded(folder, "own") or _unrecorded_case_files(folder))


def reviewed_manifest(root: Path, name: str) -> Manifest:
    """The manifest of a scan's reviewed results, in the results folder `root`."""
    folder = root / REVIEWED / name
    return Manifest(folder, lambda: _recorded(root / name, "reviewed") or _unrecorded_case_files(folder))


def tables_manifest(root: Path) -> Manifest:
    """The manifest of the files that cover a whole results folder, and of an evaluation's."""
    return Manifest(
        root, lambda: {**(_recorded(root, "outputs") or _unrecorded_tables(root)), **_unrecorded_evaluation(root)}
    )
