"""Outlines in DICOM segmentations and structure sets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nodulenet.core.errors import DataError
from nodulenet.core.scan import Grid
from nodulenet.io.datasets.choosing import Label
from nodulenet.io.datasets.contours import structure_mask
from nodulenet.io.datasets.instances import Drawing
from nodulenet.io.datasets.segments import lesions_of, on_scan
from nodulenet.io.dicom.files import Location, parse, text_of

if TYPE_CHECKING:
    from pydicom import Dataset

LABEL_MODALITIES = ("SEG", "RTSTRUCT")


class BadLabelError(DataError):
    """A label file that cannot be used. It costs only its own scan."""


def series_named_by(header: "Dataset") -> set[str]:
    """The UIDs of the series that a segmentation or a structure set says it was drawn on."""
    frames = header.get("ReferencedFrameOfReferenceSequence", ())
    studies = [study for frame in frames for study in frame.get("RTReferencedStudySequence", ())]
    series = [each for study in studies for each in study.RTReferencedSeriesSequence]
    return {text_of(each, "SeriesInstanceUID") for each in (*series, *header.get("ReferencedSeriesSequence", ()))} - {
        ""
    }


def labels_in(header: "Dataset") -> list[Label]:
    """A segment's name includes its coded type, since its label often says nothing."""
    if text_of(header, "Modality") == "RTSTRUCT":
        return [Label(int(roi.ROINumber), text_of(roi, "ROIName")) for roi in header.StructureSetROISequence]
    labels = []
    for segment in header.SegmentSequence:
        kinds = [text_of(code, "CodeMeaning") for code in segment.get("SegmentedPropertyTypeCodeSequence", ())]
        names = dict.fromkeys(filter(None, [text_of(segment, "SegmentLabel"), *kinds]))
        labels.append(Label(int(segment.SegmentNumber), " / ".join(names)))
    return [label for label in labels if label.value]  # 0 is a label map's background.


def _tidy_for_highdicom(dataset: "Dataset") -> None:
    """Published files list their images twice, and do not index their frames by segment. highdicom refuses both."""
    from pydicom import Dataset

    if "ReferencedSeriesSequence" in dataset:
        dataset.pop("StudiesContainingOtherReferencedInstancesSequence", None)
    if text_of(dataset, "SegmentationType") == "LABELMAP":
        return
    by_segment = Dataset()
    by_segment.DimensionIndexPointer = "ReferencedSegmentNumber"
    by_segment.FunctionalGroupPointer = "SegmentIdentificationSequence"
    dataset.DimensionIndexSequence = [by_segment]
    shared = dataset.SharedFunctionalGroupsSequence[0].pop("SegmentIdentificationSequence", None)
    for frame in dataset.PerFrameFunctionalGroupsSequence:
        if shared:
            frame.add(shared)
        number = frame.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        frame.FrameContentSequence[0].DimensionIndexValues = number


def _segment(dataset: "Dataset", number: int, grid: Grid) -> np.ndarray:
    import highdicom

    _tidy_for_highdicom(dataset)
    volume = highdicom.seg.Segmentation.from_dataset(dataset, copy=False).get_volume(segment_numbers=[number])
    shares = volume.array[..., 0]
    own = Grid(shares.shape, volume.affine[:3, 3], volume.affine[:3, :3].T)
    return on_scan(shares >= 0.5 * max(shares.max(), 1e-6), own, grid)


@dataclass(frozen=True)
class DicomLabels:
    """The chosen segments and structures of each file that belongs to one series."""

    files: tuple[tuple[Location, tuple[Label, ...]], ...]
    series_uid: str

    def _mask(self, dataset: "Dataset", number: int, grid: Grid) -> np.ndarray:
        if text_of(dataset, "Modality") == "SEG":
            return _segment(dataset, number, grid)
        named = series_named_by(dataset)
        return structure_mask(dataset, number, grid, names_other_series=bool(named) and self.series_uid not in named)

    def masks(self, grid: Grid) -> Iterator[tuple[str, np.ndarray]]:
        """Each label's name for messages, and its mask on the scan's grid."""
        for location, labels in self.files:
            try:
                dataset = parse(location, with_pixels=True)
                assert dataset is not None
                for label in labels:
                    yield f"{location.path}: the label {label}", self._mask(dataset, label.value, grid)
            except ImportError as error:
                raise DataError("Reading a segmentation needs another package: pip install highdicom") from error
            except Exception as error:  # The libraries raise whatever the broken bytes lead to.
                raise BadLabelError(f"{location.path}: its outlines cannot be read ({error}).") from error

    def _filled_masks(self, grid: Grid) -> Iterator[tuple[str, np.ndarray]]:
        for name, mask in self.masks(grid):
            if not mask.any():
                raise BadLabelError(f"{name} outlines nothing within its scan.")
            yield name, mask

    def read(self, grid: Grid, read_hu: Callable[[], np.ndarray]) -> tuple[np.ndarray, Drawing]:
        """Instance labels `[D, H, W]` on the scan's grid, and what they show."""
        return lesions_of(self._filled_masks(grid), grid, read_hu)
