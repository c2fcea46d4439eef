"""DICOM series with segmentations or structure sets anywhere beside them. Only headers are read."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nodulenet.core.config import DataConfig
from nodulenet.core.errors import DataError
from nodulenet.core.output_kinds import is_result
from nodulenet.core.terminal import progress_bar
from nodulenet.io.cases import Case
from nodulenet.io.datasets.choosing import HOW_TO_CHOOSE, AmbiguousError, Label, chosen, in_words
from nodulenet.io.datasets.dicom_labels import LABEL_MODALITIES, DicomLabels, labels_in, series_named_by
from nodulenet.io.datasets.folder import with_tables
from nodulenet.io.datasets.lidc_dicom import ReadersSegmentations, annotation_of
from nodulenet.io.datasets.records import Dataset, Record
from nodulenet.io.dicom.files import DicomFile, Location, read_headers, text_of, walk
from nodulenet.io.dicom.series import is_ct_slice

NO_LESIONS = "no-lesions.txt"  # beside a series that has been read, and has none


@dataclass
class _Series:
    patient: str
    study: str
    frame: str
    locations: list[Location] = field(default_factory=list)


class _LabelFile(NamedTuple):
    location: Location
    series: set[str]  # that it refers to
    frames: set[str]
    labels: list[Label]
    annotation: tuple[str, str] | None  # if it is a LIDC reader's
    problem: str | None = None


def _label_file(file: DicomFile) -> _LabelFile:
    header = file.header
    frames = [header, *header.get("ReferencedFrameOfReferenceSequence", ())]
    series_uids = series_named_by(header)
    frame_uids = {text_of(each, "FrameOfReferenceUID") for each in frames} - {""}
    try:
        return _LabelFile(file.location, series_uids, frame_uids, labels_in(header), annotation_of(header))
    except (AttributeError, ValueError, TypeError) as error:
        return _LabelFile(
            file.location, series_uids, frame_uids, [], None, f"{file.location.path}: it is damaged ({error})."
        )


class _Index:
    """What is kept of each header: all of them would not fit in memory."""

    def __init__(self, root: Path) -> None:
        self.series: dict[str, _Series] = {}
        self.label_files: list[_LabelFile] = []
        self.reports: dict[tuple[str, str], Location] = {}  # of LIDC's readers
        self.damaged: dict[Path, list[str]] = defaultdict(list)  # by folder
        paths = walk(root)
        results = set(filter(is_result, {path.parent for path in paths}))
        with progress_bar(True) as bar:
            for path in bar.track(
                [path for path in paths if path.parent not in results], description="Reading headers"
            ):
                self._add(Location(path))
        self._by_frame = defaultdict(list)
        for uid, series in self.series.items():
            self._by_frame[series.frame].append(uid)

    def _add(self, location: Location) -> None:
        files, damaged = read_headers([location])
        self.damaged[location.folder] += damaged.values()
        for file in files:
            if file.text("Modality") in LABEL_MODALITIES:
                try:
                    self.label_files.append(_label_file(file))
                except Exception as error:  # pydicom raises whatever the broken bytes lead to.
                    self.damaged[location.folder].append(f"'{location}' is damaged ({error}).")
            elif file.text("Modality") == "SR" and (annotation := annotation_of(file.header)):
                self.reports[annotation] = location
            elif is_ct_slice(file):
                known = _Series(file.text("PatientID"), file.text("StudyInstanceUID"), file.text("FrameOfReferenceUID"))
                self.series.setdefault(file.text("SeriesInstanceUID"), known).locations.append(location)

    def series_of(self, file: _LabelFile) -> str | None:
        """The one that it refers to; or else the largest in its frame of reference."""
        referred = sorted(file.series & self.series.keys())
        in_frame = [uid for frame in sorted(file.frames) for uid in self._by_frame[frame]]
        return max(referred or in_frame, key=lambda uid: len(self.series[uid].locations), default=None)


def _record(uid: str, series: _Series, outlines: DicomLabels | ReadersSegmentations | None) -> Record:
    case = Case(uid, series.locations[0].folder, tuple(series.locations), study=f"{series.study} {uid}")
    return Record(uid, case, outlines, patient=series.patient or None)


def read_dicom_folder(root: Path, config: DataConfig) -> Dataset:
    """The CT series that have a lesion among their labels. A case's id is its series UID."""
    index = _Index(root)
    clear = [uid for uid, series in index.series.items() if (series.locations[0].folder / NO_LESIONS).exists()]
    if not index.label_files and not clear:
        raise DataError(
            f"{root}: found no labels: no annotations.csv, masks/, labelsTr/, DICOM SEG, RTSTRUCT or LIDC XML. "
            "Set data.annotations or data.datalist; docs/datasets.md shows the layouts."
        )
    notes = [f"{folder}: {problem}" for folder, problems in index.damaged.items() for problem in problems]
    by_series = defaultdict(list)
    for file in index.label_files:
        if (uid := index.series_of(file)) is None:
            notes.append(file.problem or f"{file.location.path}: the CT that it refers to is not here.")
        else:
            by_series[uid].append(file)
    records = []
    ambiguous = []
    for uid, files in by_series.items():
        if problem := next((file.problem for file in files if file.problem), None):
            notes.append(f"{problem} Its scan is left out.")
            continue
        if readers := [file for file in files if file.annotation and len(file.labels) == 1]:
            labels = DicomLabels(tuple((file.location, tuple(file.labels)) for file in readers), uid)
            reports = tuple(index.reports.get(file.annotation) for file in readers if file.annotation)
            records.append(_record(uid, index.series[uid], ReadersSegmentations(labels, reports, config.min_readers)))
            continue
        try:
            # Each file's labels are judged beside the others', since each organ may have a file of its own.
            lesions = chosen([label for file in files for label in file.labels], config.labels, files[0].location.path)
        except AmbiguousError as error:
            ambiguous.append(error)
            continue
        parts = [(file.location, tuple(label for label in file.labels if label in lesions)) for file in files]
        if lesions:
            records.append(_record(uid, index.series[uid], DicomLabels(tuple(part for part in parts if part[1]), uid)))
        else:
            notes.append(
                f"{files[0].location.path}: none of {in_words(files[0].labels)} is chosen. Its scan is left out."
            )
    if ambiguous:
        raise ambiguous[0]
    if by_series and not records and config.labels is not None:
        every = in_words([label for file in index.label_files for label in file.labels])
        raise DataError(f"{root}: '{config.labels}' chooses none of the labels, which are {every}.", HOW_TO_CHOOSE)
    records += [_record(uid, index.series[uid], None) for uid in clear if uid not in by_series]
    if unlabelled := len(index.series.keys() - {*by_series, *clear}):
        notes.append(f"{unlabelled} CT series have no labels, and are left out.")
    return with_tables(Dataset(records, notes=notes), root, config)
