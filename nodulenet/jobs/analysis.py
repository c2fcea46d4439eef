"""Scoring a results folder against a data set's labels, lesion by lesion."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nodulenet.core.config import DataConfig
from nodulenet.core.errors import DataError, NoduleNetError, UsageError, listing
from nodulenet.core.files import StrPath
from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule
from nodulenet.core.output_kinds import PREDICTIONS, STATE
from nodulenet.core.output_manifests import tables_manifest
from nodulenet.core.scan import Grid
from nodulenet.evaluation.froc import Froc
from nodulenet.evaluation.froc_files import write_evaluation
from nodulenet.evaluation.lesions import Lesion, LesionStatus, ScoredScan, score_scan, sensitivity_by
from nodulenet.evaluation.roc import Roc, roc_of
from nodulenet.evaluation.summary import ALL_SEEN, SEEN_KEY, seen_warnings, summarise
from nodulenet.inference.measuring import site_of
from nodulenet.io.cases import Case
from nodulenet.io.datasets import Record, read_dataset
from nodulenet.io.datasets.choosing import AmbiguousError
from nodulenet.io.marks import Prediction, read_predictions
from nodulenet.io.volumes import open_volume
from nodulenet.reporting.error_page import MOST_PICTURED, LesionPictures, pictured, write_error_files
from nodulenet.reporting.results.case import Facts
from nodulenet.reporting.results.folder import ResultsFolder
from nodulenet.reporting.results.model_store import ModelStore

_SEEN_UNKNOWN = (
    "The model's file is gone, or does not record its training scans. Make sure that it was trained on none of these."
)
_FIRST_CHANNEL = "_0000"
_ALL_PARTLY = (
    "No scan is fully labelled, so false positives are undercounted, and the CPM is little more than a sensitivity."
)


class _Result(NamedTuple):
    name: str
    marks: Sequence[Nodule | Prediction]
    facts: Facts | None = None  # None for a table's rows


@dataclass(frozen=True)
class Analysis:
    """Of some results."""

    froc: Froc
    lesions: list[Lesion]
    scan_roc: Roc | None
    records: dict[str, Record]  # by the results' ids
    warnings: list[str]
    seen: dict[str, str]  # the scans that are left out as seen: their ids in the data set, by the results' ids

    def summary(self) -> dict[str, Any]:
        """The content of `evaluation.json`."""
        dice = [lesion.dice for lesion in self.lesions if lesion.dice is not None]
        errors = [lesion.size_error_mm for lesion in self.lesions if lesion.size_error_mm is not None]
        return summarise(self.froc) | {
            "warnings": self.warnings,
            "lesions": {
                str(status): sum(lesion.status == status for lesion in self.lesions) for status in LesionStatus
            },
            "mean_dice": float(np.mean(dice)) if dice else None,
            "size_bias_mm": float(np.mean(errors)) if errors else None,
            "sensitivity_by": sensitivity_by(self.lesions),
            "scan_auc": self.scan_roc.area if self.scan_roc else None,
            SEEN_KEY: list(self.seen),
        }

    def _pictures(self, lesions: list[Lesion]) -> list[LesionPictures]:
        """Each scan is read once."""
        made: dict[int, LesionPictures] = {}
        for name in dict.fromkeys(lesion.scan_id for lesion in lesions):
            with suppress(NoduleNetError):
                case = self.records[name].load()
                own = (lesion for lesion in lesions if lesion.scan_id == name)
                made |= {id(lesion): pictured(lesion, case.scan, case.labels) for lesion in own}
        return [made.get(id(lesion), LesionPictures(lesion, [])) for lesion in lesions]

    def write(self, folder: Path, summary: dict[str, Any], curves: Mapping[str, Froc] | None = None) -> None:
        """`evaluation.json`, `froc.png`, `lesions.csv` and `errors.html`. The plot has `curves`, or else this one."""
        missed = sorted(
            (each for each in self.lesions if each.status == LesionStatus.MISSED),
            key=lambda each: -(each.diameter_mm or 0),
        )
        false = sorted(
            (each for each in self.lesions if each.status == LesionStatus.FALSE),
            key=lambda each: -(each.probability or 0),
        )
        manifest = tables_manifest(folder)
        write_evaluation(manifest, curves or {"": self.froc}, summary)
        pictures = self._pictures([*missed[:MOST_PICTURED], *false[:MOST_PICTURED]])
        write_error_files(manifest, self.lesions, summary, pictures, self.scan_roc)


def _results_in(path: Path, known: list[str], warnings: list[str]) -> list[_Result]:
    if not path.is_dir():
        marks = read_predictions(path, known=known)
        warnings.append("A table does not say which scans were run, so only those with a mark are scored.")
        return [_Result(name, found) for name, found in marks.items()]
    folder = ResultsFolder(path)
    results = []
    for name, entry in folder.catalogue.entries().items():
        try:
            facts = entry.case.facts(entry.case.header())
            results.append(_Result(name, facts.findings.nodules, facts))
        except DataError as error:
            warnings.append(f"{name} is left out: {error}")
    if failed := sorted(folder.attempts.all().keys() - {result.name for result in results}):
        warnings.append(f"These scans could not be processed, and are not scored: {listing(failed)}.")
    return results


def _keys_of(result: _Result) -> list[str]:
    """The surest first: its series or its file, and only then its name."""
    names = [result.name, result.name.removesuffix(_FIRST_CHANNEL)]
    if result.facts is None:
        return names
    return [result.facts.findings.source.get("series_uid") or "", *map(os.path.realpath, result.facts.places), *names]


def _paired(results: list[_Result], records: list[Record]) -> list[tuple[_Result, Record]]:
    by_key = {record.id: record for record in records}
    files = [record for record in records if isinstance(record.image, Case) and not record.image.locations]
    by_key |= {os.path.realpath(path): record for record in files for path in record.image_files()[:1]}
    pairs: dict[str, tuple[_Result, Record]] = {}
    for result in results:
        if record := next((by_key[key] for key in _keys_of(result) if key in by_key), None):
            if record.id in pairs:
                raise DataError(
                    f"{pairs[record.id][0].name} and {result.name} are both results of {record.id}. Remove one."
                )
            pairs[record.id] = result, record
    return list(pairs.values())


def _grid_of(record: Record, findings: Findings | None) -> Grid:
    """It reads no voxel of a volume file, nor of DICOM that a result describes."""
    image = record.image
    if isinstance(image, Case) and not image.locations and not image.problem:
        own = open_volume(image.path).grid
        if findings and not findings.grid.axial().matches(own.axial()):
            raise DataError(f"{findings.scan_id}: its result is of another image than {image.path}.")
        return findings.grid if findings else own
    return findings.grid if findings else record.read_scan().grid


def _scored(result: _Result, record: Record, threshold: float) -> ScoredScan:
    facts = result.facts
    grid = _grid_of(record, facts.findings if facts else None)
    labels, marks = record.read_marks(grid)
    kept = [mark for mark in result.marks if mark.probability >= threshold]
    scored = score_scan(result.name, kept, marks.nodules, marks.ignored, labels, grid, record.partly_labelled)
    anatomy = facts.case.cache.anatomy(facts.key, grid) if facts else None

    def with_place(lesion: Lesion) -> Lesion:
        lobe = site_of(anatomy, np.array(lesion.center_mm), lesion.diameter_mm or 0)["lobe"] if anatomy else None
        step_mm = round(float(grid.axial().spacing[0]), 3)
        values = {**record.values, **lesion.values}
        return replace(lesion, lobe=str(lobe) if lobe else None, slice_step_mm=step_mm, values=values)

    return scored._replace(lesions=list(map(with_place, scored.lesions)))


class SeenCases(NamedTuple):
    """Which of a results folder's scans its models have learnt from."""

    names: list[str]
    warnings: list[str]  # of models for which that is not known


def seen_cases(results: Path) -> SeenCases:
    """For a results folder, or for its `predictions.csv`. Any other table does not say which model made it."""
    root = results if results.is_dir() else results.parent
    if not results.is_dir() and not (results.name == PREDICTIONS and (root / STATE).is_dir()):
        return SeenCases([], [])
    models = ModelStore(root)
    references: dict[str, set[str]] = {}
    names = []
    for name, entry in ResultsFolder(root).catalogue.entries().items():
        with suppress(DataError):  # Scoring reports it.
            facts = entry.case.facts(entry.case.header())
            sha256 = facts.findings.model_sha256
            if sha256 not in references:
                references[sha256] = models.cases_seen(sha256, facts.detection.model_path)
            if facts.findings.source.get("reference") in references[sha256]:
                names.append(name)
    return SeenCases(names, [] if all(references.values()) else [_SEEN_UNKNOWN])


def analyse(
    results: StrPath,
    data: DataConfig,
    threshold: float = 0.0,
    progress: Callable[[str, int, int], object] = lambda stage, done, total: None,
    leave_out: Collection[str] = (),
) -> Analysis:
    """Scores predictions lesion by lesion, on the labelled scans that they cover.

    A scan that the model has learnt from, or whose labels cannot be read, is named in a warning and left out.

    Args:
        results: A results folder, or a table of predictions.
        data: The labelled scans, in any layout that training takes.
        threshold: Marks of a lower probability are left out.
        progress: Is called with a description, the number of scans done and their total.
        leave_out: The data set's ids of the scans that another model in a comparison has learnt from.

    Returns:
        The FROC curve, and a row for each reference lesion and each false mark.
    """
    if not 0 <= threshold <= 1:
        raise UsageError(f"The threshold is a probability from 0 to 1, not {threshold}.")
    dataset = read_dataset(data)
    if dataset.problems:
        raise DataError(f"{data.root}: {' '.join(dataset.problems)}")
    warnings = list(dataset.notes)
    found = _results_in(Path(results), [record.id for record in dataset.records], warnings)
    pairs = _paired(found, dataset.records)
    if not pairs:
        ours, theirs = listing([each.name for each in found]), listing([record.id for record in dataset.records])
        raise DataError(f"{results}: no result ({ours or 'none'}) is of a labelled scan ({theirs or 'none'}).")
    if unlabelled := [result.name for result in found if not any(result is paired for paired, _ in pairs)]:
        warnings.append(f"These results have no labels, and are not scored: {listing(unlabelled)}.")
    if len(pairs) < len(dataset.records):
        warnings.append(f"{len(dataset.records) - len(pairs)} labelled scans have no result, and are not scored.")
    seen = seen_cases(Path(results))
    left_as_seen = {
        result.name: record.id for result, record in pairs if result.name in seen.names or record.id in leave_out
    }
    pairs = [(result, record) for result, record in pairs if result.name not in left_as_seen]
    if not pairs:
        raise DataError(f"{results}: {ALL_SEEN}")
    scans = []
    records = {}
    left_out = []
    for done, (result, record) in enumerate(pairs):
        progress(f"{result.name}: scoring", done, len(pairs))
        try:
            scans.append(_scored(result, record, threshold))
            records[result.name] = record
        except AmbiguousError:
            raise
        except NoduleNetError as error:
            left_out.append(f"{result.name} is left out: {error}")
    if not any(len(scan.outcome.nodule_scores) for scan in scans):
        cause = " ".join(left_out[:1]) or "None of them has a lesion, so there is no sensitivity."
        raise DataError(f"{data.root}: no labelled scan can be scored. {cause}")
    warnings += left_out + seen_warnings(list(left_as_seen)) + seen.warnings
    if not any(scan.outcome.is_whole for scan in scans):
        warnings.append(_ALL_PARTLY)
    whole = [scan for scan in scans if scan.outcome.is_whole]
    scores = [max((lesion.probability or 0 for lesion in scan.lesions), default=0) for scan in whole]
    return Analysis(
        froc=Froc([scan.outcome for scan in scans]),
        lesions=[lesion for scan in scans for lesion in scan.lesions],
        scan_roc=roc_of(scores, [len(scan.outcome.nodule_scores) > 0 for scan in whole]),
        records=records,
        warnings=warnings,
        seen=left_as_seen,
    )
