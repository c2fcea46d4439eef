"""Outlines in DICOM segmentations and structure sets."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import ndimage

from nodulenet.core.errors import DataError
from nodulenet.core.nodule import tight_mask
from nodulenet.core.scan import Grid
from nodulenet.io.datasets.choosing import Label
from nodulenet.io.datasets.instances import Drawing, check_no_organ, describe_instances, separate_places
from nodulenet.io.dicom.files import Location, parse, text_of

if TYPE_CHECKING:
    from pydicom import Dataset

LABEL_MODALITIES = ("SEG", "RTSTRUCT")
_AREAS = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
_SAME_LESION_SHARE = 0.25  # of the smaller of two outlines, that lies in the other
_PLANE_DECIMALS = 1  # in slices


class BadLabelError(DataError):
    """A label file that cannot be used. It costs only its own scan."""


class Piece(NamedTuple):
    """A mask in its own box of the scan's voxels."""

    mask: np.ndarray
    start: tuple[int, ...]

    @property
    def region(self) -> tuple[slice, ...]:
        """Where it lies in the scan's array."""
        return tuple(map(slice, self.start, np.add(self.start, self.mask.shape)))

    def within(self, region: tuple[slice, ...]) -> np.ndarray:
        """As a mask of another region of the scan."""
        low = np.array([part.start for part in region])
        high = np.array([part.stop for part in region])
        voxels = np.argwhere(self.mask) + self.start
        mask = np.zeros(high - low, bool)
        mask[tuple((voxels[((voxels >= low) & (voxels < high)).all(1)] - low).T)] = True
        return mask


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
    piece = Piece(*tight_mask(shares >= 0.5 * max(shares.max(), 1e-6), (0, 0, 0)))
    mask = np.zeros(grid.shape, bool)
    if not piece.mask.size:
        return mask
    own = Grid(shares.shape, volume.affine[:3, 3], volume.affine[:3, :3].T).crop(piece.start, piece.mask.shape)
    corners = grid.to_voxels(own.to_world(np.indices((2, 2, 2)).reshape(3, -1).T * own.shape))
    low = np.floor(corners.min(0)).clip(0, grid.shape).astype(int)
    high = np.ceil(corners.max(0)).clip(0, grid.shape).astype(int)
    region = mask[tuple(map(slice, low, high))]
    places = own.to_voxels(grid.to_world(np.indices(region.shape).reshape(3, -1).T + low + 0.5)) - 0.5
    filled = ndimage.map_coordinates(piece.mask.astype(np.float32), places.T, order=1, mode="grid-constant")
    region[:] = filled.reshape(region.shape) >= 0.5
    return mask


def _contours(structure: "Dataset", grid: Grid) -> dict[float, list[np.ndarray]]:
    """By their height in slices: loops `[N, 2]` of rows and columns."""
    planes = defaultdict(list)
    for contour in structure.get("ContourSequence", ()):
        if text_of(contour, "ContourGeometricType") in _AREAS:
            voxels = grid.to_voxels(np.array(text_of(contour, "ContourData").split("\\"), float).reshape(-1, 3))
            planes[round(float(voxels[:, 0].mean()), _PLANE_DECIMALS)].append(voxels[:, 1:])
    return planes


def _structure(dataset: "Dataset", number: int, grid: Grid) -> np.ndarray:
    """Each slice takes the nearest plane's contours. A loop inside another is a hole."""
    from matplotlib.path import Path

    mask = np.zeros(grid.shape, bool)
    own = [each for each in dataset.ROIContourSequence if int(each.ReferencedROINumber) == number]
    planes = _contours(own[0], grid) if own else {}
    if not planes:
        return mask
    heights = np.array(sorted(planes))
    # Two planes alone may be two lesions, and say nothing of the step between the slices that were drawn on.
    step = float(np.median(np.diff(heights))) if len(heights) > 2 else 1.0
    for index, plane in enumerate(mask):
        nearest = heights[np.abs(heights - index - 0.5).argmin()]
        for loop in planes[nearest] if abs(nearest - index - 0.5) <= max(step, 1) / 2 else ():
            low = np.floor(loop.min(0)).clip(0).astype(int)
            region = plane[tuple(map(slice, low, np.ceil(loop.max(0)).clip(0).astype(int)))]
            centres = np.indices(region.shape).reshape(2, -1).T + low + 0.5
            region ^= Path(loop).contains_points(centres).reshape(region.shape)
    return mask


def _same_lesions(pieces: list[Piece]) -> list[list[Piece]]:
    """Outlines that overlap, also through others, are one lesion's."""

    def overlap(first: Piece, second: Piece) -> bool:
        shared = np.count_nonzero(second.within(first.region) & first.mask)
        return bool(shared > _SAME_LESION_SHARE * min(first.mask.sum(), second.mask.sum()))

    groups: list[list[Piece]] = []
    for piece in pieces:
        touched = [any(overlap(piece, other) for other in group) for group in groups]
        joined = [other for group, is_touched in zip(groups, touched) if is_touched for other in group]
        groups = [*(group for group, is_touched in zip(groups, touched) if not is_touched), [*joined, piece]]
    return groups


def _consensus(pieces: list[Piece]) -> Piece:
    """The voxels that at least half of the outlines include."""
    low = np.min([piece.start for piece in pieces], 0)
    high = np.max([np.add(piece.start, piece.mask.shape) for piece in pieces], 0)
    votes = np.sum([piece.within(tuple(map(slice, low, high))) for piece in pieces], 0)
    return Piece(votes >= min(len(pieces) / 2, votes.max()), tuple(low))


@dataclass(frozen=True)
class DicomLabels:
    """The chosen segments and structures of each file that belongs to one series."""

    files: tuple[tuple[Location, tuple[Label, ...]], ...]

    def _masks(self, grid: Grid) -> Iterator[tuple[str, np.ndarray]]:
        for location, labels in self.files:
            try:
                dataset = parse(location, with_pixels=True)
                assert dataset is not None
                draw = _segment if text_of(dataset, "Modality") == "SEG" else _structure
                for label in labels:
                    yield f"{location.path}: the label {label}", draw(dataset, label.value, grid)
            except ImportError as error:
                raise DataError("Reading a segmentation needs another package: pip install highdicom") from error
            except Exception as error:  # The libraries raise whatever the broken bytes lead to.
                raise BadLabelError(f"{location.path}: its outlines cannot be read ({error}).") from error

    def read(self, grid: Grid, read_hu: Callable[[], np.ndarray]) -> tuple[np.ndarray, Drawing]:
        """Instance labels `[D, H, W]` on the scan's grid, and what they show."""
        pieces = []
        for name, mask in self._masks(grid):
            if not mask.any():
                raise BadLabelError(f"{name} outlines nothing within its scan.")
            check_no_organ(mask, grid, read_hu, name)
            whole = Piece(*tight_mask(mask, (0, 0, 0)))
            places = separate_places(whole.mask, grid)
            pieces += [Piece(*tight_mask(places == number, whole.start)) for number in range(1, places.max() + 1)]
        labels = np.zeros(grid.shape, np.uint16)
        for number, lesion in enumerate(map(_consensus, _same_lesions(pieces)), 1):
            labels[lesion.region][lesion.mask] = number
        return labels, Drawing(tuple(describe_instances(labels, grid).values()))
