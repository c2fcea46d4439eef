"""Downloading CT series with their labels from the NCI Imaging Data Commons, through `idc-index`."""

import logging
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from nodulenet.core.errors import NoduleNetError, UsageError, listing
from nodulenet.core.files import locked
from nodulenet.io.collections import COLLECTIONS
from nodulenet.io.datasets.dicom_folder import NO_LESIONS

_INCOMING = ".nodulenet-incoming"
_MB = 1e6


@dataclass(frozen=True)
class Series:
    """One series of a download."""

    uid: str
    patient: str
    modality: str
    files: int
    size_mb: float
    licence: str
    doi: str
    has_no_lesions: bool = False

    def folder(self, root: Path) -> Path:
        """Where its files go."""
        return root / re.sub(r"[^\w-]", "_", self.patient) / f"{self.modality}_{self.uid}"

    def is_in(self, root: Path) -> bool:
        """Whether all its files are there."""
        return len(list(self.folder(root).glob("*.dcm"))) >= self.files


@cache
def _client() -> Any:
    try:
        from idc_index import IDCClient
    except ImportError as error:
        raise UsageError("Downloading needs another package: pip install idc-index") from error
    logging.getLogger("idc_index").setLevel(logging.CRITICAL)  # Its progress is shown here, and its failures found.
    return IDCClient()


def _belongs_to(label: Any, ct: Any, scans_in_study: int) -> bool:
    """The index does not say which series a label refers to. Where a study has several, its description does."""
    description = str(label.SeriesDescription)
    return scans_in_study == 1 or description == ct.SeriesDescription or description.endswith(f": {ct.SeriesNumber}")


def _series(row: Any, has_no_lesions: bool = False) -> Series:
    size = (int(row.instanceCount), float(row.series_size_MB))
    return Series(
        row.SeriesInstanceUID,
        row.PatientID,
        row.Modality,
        *size,
        row.license_short_name,
        row.source_DOI,
        has_no_lesions,
    )


def _planned(name: str, only: Collection[str] | None) -> list[Series]:
    """Each CT follows its labels, so that a download that is cut short leaves no scan without them."""
    collection = COLLECTIONS[name]
    rows = _client().index.query("collection_id == @collection.idc_id")
    analysis = rows.analysis_result_id.fillna("")
    kinds = ["SEG", "RTSTRUCT", "SR"] if name == "lidc" else ["SEG", "RTSTRUCT"]
    labels = defaultdict(list)
    for row in rows[(analysis == collection.labels_id) & rows.Modality.isin(kinds)].itertuples():
        labels[row.StudyInstanceUID].append(row)
    scans = rows[(analysis == "") & (rows.Modality == "CT")].sort_values(["PatientID", "SeriesInstanceUID"])
    counts = scans.StudyInstanceUID.value_counts().to_dict()
    planned = []
    for ct in (scans if only is None else scans[scans.SeriesInstanceUID.isin(only)]).itertuples():
        own = [each for each in labels[ct.StudyInstanceUID] if _belongs_to(each, ct, counts[ct.StudyInstanceUID])]
        if own or only is not None or collection.is_fully_labelled or collection.labels_id is None:
            planned += [*map(_series, own), _series(ct, collection.is_fully_labelled and not own)]
    return planned


def plan_download(
    names: Sequence[str], patients: int | None = None, only: Collection[str] | None = None
) -> list[Series]:
    """Lists what a download would fetch. The index is part of `idc-index`, so this needs no network.

    Args:
        names: Of collections, such as `lidc`. Of one that has labels, only the labelled scans are taken; of LIDC, all.
        patients: Take only this many patients of each collection: the first by id.
        only: Take only the CT series with these UIDs.

    Returns:
        The CT series and their labels.
    """
    if unknown := [name for name in names if name not in COLLECTIONS]:
        raise UsageError(f"There is no collection {listing(unknown)}. Choose from {', '.join(COLLECTIONS)}.")
    plans = [_planned(name, only) for name in names]
    if missing := sorted(set(only or ()) - {series.uid for plan in plans for series in plan}):
        raise UsageError(f"These are not CT series of {', '.join(names)}: {listing(missing)}.")
    chosen: dict[str, Series] = {}
    for plan in plans:
        first = set(list(dict.fromkeys(series.patient for series in plan))[:patients])
        chosen |= {series.uid: series for series in plan if series.patient in first}
    return list(chosen.values())


def _move_in(series: Series, source: Path, root: Path) -> None:
    """A new folder appears whole. One that exists only gains the files that it lacks."""
    if series.has_no_lesions:
        (source / NO_LESIONS).write_text("No reader outlined a lesion in this series.\n")
    folder = series.folder(root)
    folder.parent.mkdir(exist_ok=True)
    if not folder.exists():
        source.rename(folder)
        return
    for file in list(source.iterdir()):
        if not (folder / file.name).exists():
            file.rename(folder / file.name)


def _fetch(wanted: list[Series], root: Path) -> None:
    incoming = root / _INCOMING
    shutil.rmtree(incoming, ignore_errors=True)
    incoming.mkdir()
    _client().download_from_selection(
        str(incoming),
        seriesInstanceUID=[series.uid for series in wanted],
        dirTemplate="%SeriesInstanceUID",
        show_progress_bar=False,
    )
    for series in wanted:
        if (arrived := len(list((incoming / series.uid).glob("*.dcm")))) < series.files:
            raise NoduleNetError(
                f"{series.patient}: only {arrived} of the {series.files} files of series {series.uid} arrived. "
                "Check the connection, and run the same download again to resume."
            )
        _move_in(series, incoming / series.uid, root)
    shutil.rmtree(incoming)


def download(plan: Sequence[Series], root: Path, advance: Callable[[float], None] = lambda size_mb: None) -> None:
    """Fetches the series that a folder lacks, a patient at a time. It replaces no file.

    Args:
        plan: From `plan_download`.
        root: The folder, which is then ready for `data.root`.
        advance: Is called with the megabytes of each patient that has arrived.
    """
    with locked(root):
        by_patient = defaultdict(list)
        for series in plan:
            if not series.is_in(root):
                by_patient[series.patient].append(series)
        needed = sum(series.size_mb for own in by_patient.values() for series in own) * _MB
        if needed > (free := shutil.disk_usage(root).free):
            raise NoduleNetError(
                f"{root}: this needs {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free.", "--patients"
            )
        for wanted in by_patient.values():
            _fetch(wanted, root)
            advance(sum(series.size_mb for series in wanted))
