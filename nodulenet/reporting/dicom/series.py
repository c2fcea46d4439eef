"""What all DICOM objects of one result share: their sources, their identity and their UIDs."""

from dataclasses import dataclass
from datetime import datetime
from enum import IntEnum
from functools import cached_property
from typing import Any

import highdicom as hd
import numpy as np
from contourpy import contour_generator
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.sr.coding import Code as DicomCode
from pydicom.uid import UID, ExplicitVRLittleEndian

from nodulenet.core.about import __version__
from nodulenet.core.attributes import Code
from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule
from nodulenet.core.records import digest_of
from nodulenet.core.scan import Grid, Scan, uid_from
from nodulenet.io.dicom.files import ignore_dicom_warnings, text_of
from nodulenet.io.dicom.pixels import is_lossy
from nodulenet.reporting.dicom.sources import add_identity, identity_of, source_images
from nodulenet.reporting.views import sample

NODULE = DicomCode("27925004", "SCT", "Nodule")
LUNG = DicomCode("39607008", "SCT", "Lung")
COLOURS = ((255, 196, 0), (0, 200, 255), (255, 90, 160), (120, 230, 90), (255, 130, 40), (180, 140, 255))
_NOT_CONTENT = ("input", "run_time", "notes", "package_version", "since_review")


class SeriesNumber(IntEnum):
    """Of each kind of object."""

    SEGMENTATION = 9001
    REPORT = 9002
    PICTURES = 9003
    PRESENTATION = 9004
    PDF = 9005
    STRUCTURES = 9006


@dataclass(frozen=True)
class Predecessor:
    """The report that a new one replaces."""

    series_uid: str
    instance_uid: str


@dataclass(frozen=True)
class SliceOutline:
    """A nodule on one of the source's slices."""

    source: Dataset
    frame_number: int | None  # from 1, in a multi-frame source
    plane: Grid  # of that slice
    loops: list[np.ndarray]  # each `[N, 2]`: column and row, from the slice's corner; the last point is the first


def coded(code: Code) -> DicomCode:
    """As pydicom and highdicom take it."""
    return DicomCode(*code)


def item(**elements: Any) -> Dataset:
    """A data set with these elements, by keyword."""
    dataset = Dataset()
    dataset.update(elements)  # type: ignore[arg-type]
    return dataset


def reference_to(source: Dataset) -> Dataset:
    """An item that names an image."""
    return item(ReferencedSOPClassUID=source.SOPClassUID, ReferencedSOPInstanceUID=source.SOPInstanceUID)


def new_series(seed: str, number: SeriesNumber, description: str, instance: int = 1) -> dict[str, Any]:
    """highdicom's arguments for an object whose UIDs follow from `seed`."""
    return {
        "series_instance_uid": uid_from(seed, "series", int(number)),
        "sop_instance_uid": uid_from(seed, "instance", int(number), instance),
        "series_number": int(number),
        "instance_number": instance,
        "series_description": f"{description} (research, not for clinical use)",
        "manufacturer": "nodulenet",
        "manufacturer_model_name": "nodulenet",
        "software_versions": __version__,
    }


def _tracking_uid(nodule: Nodule, findings: Findings) -> str:
    return nodule.tracking_uid or uid_from(
        findings.source.get("series_uid") or findings.source.get("reference"), nodule.id
    )


def digest_of_findings(findings: Findings) -> str:
    """Of all that DICOM objects say of them."""
    said = {key: value for key, value in findings.document().items() if key not in _NOT_CONTENT}
    said["nodules"] = [each.record() | {"tracking_uid": _tracking_uid(each, findings)} for each in findings]
    if said["assessment"]:
        said["assessment"] = {**said["assessment"], "histories": None}
    return digest_of(said)


class DicomResult:
    """One result of one scan. Its objects' UIDs follow from their content, so sending them twice adds nothing."""

    def __init__(self, scan: Scan, findings: Findings, predecessor: Predecessor | None = None) -> None:
        assert scan.dicom is not None
        ignore_dicom_warnings()
        self.scan = scan
        self.findings = findings
        self.predecessor = predecessor
        self.headers = scan.dicom.headers
        self.sources = source_images(scan)
        self.is_on_source_slices = not scan.dicom.resampled and len(self.sources) == scan.grid.shape[0]
        self.study_uid = self.sources[0].StudyInstanceUID
        self.series_uid = self.sources[0].SeriesInstanceUID
        self.frame_uid = self.sources[0].FrameOfReferenceUID

    @cached_property
    def content(self) -> str:
        """A digest of all that the objects say, and of whom."""
        instances = [source.SOPInstanceUID for source in self.sources]
        return digest_of(self.series_uid, instances, identity_of(self.headers[0]), digest_of_findings(self.findings))

    @property
    def seed(self) -> str:
        """A result that returns to what an older one said is still a new one, which replaces the one between."""
        return digest_of(self.content, self.predecessor and self.predecessor.instance_uid)

    def new_series(self, number: SeriesNumber, description: str, instance: int = 1) -> dict[str, Any]:
        """highdicom's arguments for one of its objects."""
        if self.findings.review:
            description += ", reviewed"
        return new_series(self.seed, number, description, instance)

    def new_object(self, sop_class: UID, modality: str, number: SeriesNumber, description: str) -> Dataset:
        """The common part of an object that highdicom has no class for."""
        series = self.new_series(number, description)
        made = datetime.now()
        dataset = item(
            SOPClassUID=sop_class,
            SOPInstanceUID=series["sop_instance_uid"],
            StudyInstanceUID=self.study_uid,
            SeriesInstanceUID=series["series_instance_uid"],
            Modality=modality,
            SeriesNumber=series["series_number"],
            InstanceNumber=1,
            SeriesDescription=series["series_description"],
            Manufacturer=series["manufacturer"],
            SoftwareVersions=__version__,
            InstanceCreationDate=f"{made:%Y%m%d}",
            InstanceCreationTime=f"{made:%H%M%S}",
        )
        dataset.file_meta = FileMetaDataset(item(TransferSyntaxUID=ExplicitVRLittleEndian))
        return dataset

    def finished(self, dataset: Dataset) -> Dataset:
        """The object, with the patient's identity. An image says so if its source was ever compressed with loss."""
        if "PixelData" in dataset and (lossy := next(filter(is_lossy, self.headers), None)) is not None:
            dataset.LossyImageCompression = "01"
            for keyword in ("LossyImageCompressionRatio", "LossyImageCompressionMethod"):
                if text_of(lossy, keyword):
                    dataset.add(lossy[keyword])
        dataset.SeriesDate = dataset.InstanceCreationDate
        dataset.SeriesTime = dataset.InstanceCreationTime
        add_identity(dataset, self.headers[0])
        return dataset

    def tracking_uid(self, nodule: Nodule) -> str:
        """The same in every object, and in every scan that shows the nodule."""
        return _tracking_uid(nodule, self.findings)

    @property
    def algorithm(self) -> hd.AlgorithmIdentificationSequence:
        """What drew the outlines."""
        family = DicomCode("123110", "DCM", "Artificial Intelligence")
        return hd.AlgorithmIdentificationSequence("nodulenet", family, __version__)

    @cached_property
    def has_plain_slices(self) -> bool:
        """Whether each slice is a file, with pixels of one size, so that a place on it can be named."""
        is_classic = "PerFrameFunctionalGroupsSequence" not in self.headers[0]
        return is_classic and len({text_of(header, "PixelSpacing") for header in self.headers}) == 1

    def outlines(self, nodule: Nodule) -> list[SliceOutline]:
        """On each slice as it was acquired, also if the scan was resampled."""
        assert self.scan.dicom is not None
        grid = self.scan.grid
        own = grid.crop(nodule.mask_start, nodule.mask.shape)
        positions = self.scan.dicom.positions
        heights = own.to_voxels(positions)[:, 0]
        outlines = []
        for index in np.flatnonzero((heights > 0) & (heights < own.shape[0])):
            plane = Grid((1, *grid.shape[1:]), positions[index], grid.steps)
            corner = np.floor(plane.to_voxels(own.origin)[1:]) - 2
            window = plane.crop([0, *corner], (1, own.shape[1] + 5, own.shape[2] + 5))
            loops = contour_generator(z=sample(nodule.mask, own, window, 0)[0]).lines(0.5)
            if loops:
                file, frame = self.scan.dicom.frames[index]
                number = frame + 1 if "NumberOfFrames" in self.sources[file] else None
                placed = [np.asarray(loop) + corner[::-1] + 0.5 for loop in loops]
                outlines.append(SliceOutline(self.sources[file], number, plane, placed))
        return outlines


def how_drawn(nodule: Nodule) -> str:
    """The standard's word for who made an outline. One that a reader has started or changed is not automatic."""
    return "SEMIAUTOMATIC" if nodule.is_redrawn else "AUTOMATIC"
