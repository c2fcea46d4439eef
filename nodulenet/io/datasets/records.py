"""A training case before it is read, and after."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nodulenet.core.errors import DataError
from nodulenet.core.phantom import Phantom, make_phantom
from nodulenet.core.scan import Grid, Scan
from nodulenet.io.cases import Case
from nodulenet.io.datasets.consensus import Consensus
from nodulenet.io.datasets.dicom_labels import DicomLabels
from nodulenet.io.datasets.instances import Drawing, Marks, match_instances
from nodulenet.io.datasets.lidc_dicom import ReadersSegmentations
from nodulenet.io.datasets.lidc_xml import read_consensus
from nodulenet.io.datasets.masks import MaskFile, check_values_are_known
from nodulenet.io.datasets.slicer_labels import SlicerLabels
from nodulenet.io.marks import Annotation
from nodulenet.io.scans import read_case

ALWAYS_TRAINED = -1  # as a fold

_USUAL_MIN_READERS = 3
_PHANTOM_NODULES = 2
_PHANTOM_DIAMETERS_MM = (5, 12)
_PHANTOM_EXTENT_MM = (56, 64, 96)
_PHANTOM_SPACING_MM = (1.5, 0.9, 0.9)


@dataclass(frozen=True)
class LabelledScan:
    """A case in memory, on the scan's own grid."""

    scan: Scan
    labels: np.ndarray | None  # [D, H, W] of instances, if the case has outlines
    nodules: tuple[Annotation, ...]
    ignored: tuple[Annotation, ...]


@dataclass(frozen=True)
class PhantomSeed:
    """A generated scan, which is also the source of its own outlines."""

    seed: int


@dataclass(frozen=True)
class ReadersXml:
    """Outlines in LIDC's XML."""

    path: Path
    min_readers: int  # A finding that fewer outlined is ignored.

    def read(self, grid: Grid) -> Consensus:
        """On the scan's grid."""
        return read_consensus(self.path, grid, self.min_readers)


class DrawingSettings(NamedTuple):
    """What a drawing depends on besides its files. Stored keys hash both fields, whatever the outlines' source."""

    of_instances: bool = False
    min_readers: int = _USUAL_MIN_READERS


@dataclass(frozen=True)
class Record:
    """Where a case's image and outlines are, and what the tables say of it."""

    id: str
    image: Case | PhantomSeed
    outlines: MaskFile | SlicerLabels | DicomLabels | ReadersXml | ReadersSegmentations | PhantomSeed | None = None
    nodules: tuple[Annotation, ...] | None = None  # None: take them from the outlines
    ignored: tuple[Annotation, ...] = ()
    rejected: tuple[Annotation, ...] = ()
    partly_labelled: bool = False
    patient: str | None = None
    split: str | None = None
    fold: int | None = None
    values: Mapping[str, float | str] = field(default_factory=dict, hash=False)  # the case list's other columns

    @property
    def drops_balls(self) -> bool:
        """Whether a mask of perfect balls would give only centres and sizes."""
        return isinstance(self.outlines, MaskFile) and self.outlines.drops_balls

    def image_files(self) -> list[Path]:
        """The files that the scan is read from."""
        return self.image.files() if isinstance(self.image, Case) else []

    def drawing_files(self) -> list[Path]:
        """The files that the outlines are read from."""
        if isinstance(self.outlines, MaskFile | SlicerLabels):
            return Case(self.id, self.outlines.path).files()
        if isinstance(self.outlines, ReadersXml):
            return [self.outlines.path]
        if isinstance(self.outlines, ReadersSegmentations):
            locations = [*(location for location, _ in self.outlines.labels.files), *self.outlines.reports]
            return [location.path for location in locations if location]
        if isinstance(self.outlines, DicomLabels):
            return [location.path for location, _ in self.outlines.files]
        return []

    def drawing_settings(self) -> DrawingSettings:
        """How those files are read."""
        if isinstance(self.outlines, MaskFile):
            return DrawingSettings(of_instances=self.outlines.of_instances)
        if isinstance(self.outlines, ReadersXml | ReadersSegmentations):
            return DrawingSettings(min_readers=self.outlines.min_readers)
        return DrawingSettings()

    def choice_of_labels(self) -> tuple[object, ...]:
        """What else its drawing depends on; nothing where all labels count, as in stored keys from before a choice."""
        if isinstance(self.outlines, DicomLabels):
            return tuple(labels for _, labels in self.outlines.files)
        if isinstance(self.outlines, MaskFile) and (self.outlines.ignored or self.outlines.regions):
            return self.outlines.pattern, self.outlines.classes, self.outlines.ignored, self.outlines.regions
        if isinstance(self.outlines, MaskFile) and self.outlines.pattern is not None:
            return self.outlines.pattern, self.outlines.classes
        if isinstance(self.outlines, SlicerLabels) and self.outlines.pattern is not None:
            return (self.outlines.pattern,)
        return ()

    def read_scan(self) -> Scan:
        """The scan on its own grid."""
        return _phantom(self.image.seed).scan if isinstance(self.image, PhantomSeed) else read_case(self.image)

    def read_drawing(self, grid: Grid) -> tuple[np.ndarray, Drawing]:
        """Instance labels `[D, H, W]` on the scan's grid, and what they show. The record must have outlines."""
        source = self.outlines
        assert source is not None
        if isinstance(source, PhantomSeed):
            return _phantom_drawing(_phantom(source.seed))
        if isinstance(source, ReadersXml | ReadersSegmentations):
            consensus = source.read(grid)
            return consensus.labels, Drawing(consensus.nodules, consensus.ignored)
        read_hu = cache(lambda: self.read_scan().hu)
        return source.read(grid, self.id, read_hu) if isinstance(source, MaskFile) else source.read(grid, read_hu)

    def marks(self, grid: Grid, drawing: Drawing | None) -> Marks:
        """Joins the tables with the drawing. This touches no voxel."""
        for nodule in self.nodules or ():
            if not grid.contains(nodule.center_mm):
                raise DataError(
                    f"{self.id}: the nodule at {nodule.place} is outside the scan. "
                    "Positions must be LPS; for a MONAI datalist, check data.box_frame."
                )
        if drawing is None:
            marks = Marks(tuple(replace(nodule, label=None) for nodule in self.nodules or ()), ())
        elif self.drops_balls and drawing.is_balls:
            marks = Marks(tuple(replace(ball, label=None) for ball in drawing.instances), ())
        elif self.nodules is None:
            check_values_are_known(drawing, self.id)
            marks = Marks(drawing.instances, drawing.ignored)
        else:
            marks = match_instances(drawing, self.nodules, self.id)
        if isinstance(self.outlines, MaskFile) and self.outlines.of_instances and drawing:
            classes = [self.outlines.values_of(instance.label) for instance in drawing.instances]
            marks = replace(marks, nodules=tuple(replace(n, values=own) for n, own in zip(marks.nodules, classes)))
        return replace(marks, ignored=self.ignored + marks.ignored)

    def read_marks(self, grid: Grid) -> tuple[np.ndarray | None, Marks]:
        """Its findings, and their outlines on the scan's grid if it has any."""
        if self.outlines is None:
            return None, self.marks(grid, None)
        labels, drawing = self.read_drawing(grid)
        marks = self.marks(grid, drawing)
        return marks.relabelled(labels), marks

    def load(self) -> LabelledScan:
        """Reads the whole case, without the cache."""
        scan = self.read_scan()
        labels, marks = self.read_marks(scan.grid)
        return LabelledScan(scan, labels, marks.nodules, marks.ignored)


@dataclass(frozen=True)
class Dataset:
    """The cases of a layout, with problems that stop training and notes that do not."""

    records: list[Record]
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _phantom(seed: int) -> Phantom:
    diameters = tuple(np.random.default_rng(seed).uniform(*_PHANTOM_DIAMETERS_MM, _PHANTOM_NODULES))
    return make_phantom(seed, diameters, extent_mm=_PHANTOM_EXTENT_MM, spacing_zyx=_PHANTOM_SPACING_MM)


def _phantom_drawing(phantom: Phantom) -> tuple[np.ndarray, Drawing]:
    marks = enumerate(zip(phantom.centers_mm.tolist(), phantom.diameters_mm.tolist()), 1)
    nodules = [Annotation(tuple(centre), diameter, label, {"type": "solid"}) for label, (centre, diameter) in marks]
    return phantom.labels, Drawing(tuple(nodules))


def phantom_dataset(count: int) -> Dataset:
    """`count` small generated scans, the same ones each time."""
    phantoms = [PhantomSeed(seed) for seed in range(count)]
    return Dataset([Record(f"phantom-{phantom.seed}", image=phantom, outlines=phantom) for phantom in phantoms])
