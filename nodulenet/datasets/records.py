"""A training case before it is read, and after."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from nodulenet.base.errors import DataError
from nodulenet.core.phantom import Phantom, make_phantom
from nodulenet.core.scan import Grid, Scan
from nodulenet.datasets.instances import Drawing, Marks, match_instances, read_instances
from nodulenet.datasets.lidc_xml import read_consensus
from nodulenet.io.cases import Case
from nodulenet.io.marks import Annotation
from nodulenet.io.scans import naming, read_case
from nodulenet.io.volumes import open_volume

ALWAYS_TRAINED = -1  # as a fold


@dataclass(frozen=True)
class LabelledScan:
    scan: Scan
    labels: np.ndarray | None
    nodules: tuple[Annotation, ...]
    ignored: tuple[Annotation, ...]


@dataclass(frozen=True)
class Record:
    id: str
    image: Case | int  # or a phantom's seed
    mask: Path | None = None
    instances: bool = False  # whether a mask with one value is one nodule, and not binary
    xml: Path | None = None
    nodules: tuple[Annotation, ...] | None = None  # None: take them from the mask or the XML
    ignored: tuple[Annotation, ...] = ()
    rejected: tuple[Annotation, ...] = ()
    partly_labelled: bool = False
    drops_balls: bool = False  # whether instances that are all perfect balls only stand for centres and sizes
    min_readers: int = 3
    patient: str | None = None
    split: str | None = None
    fold: int | None = None

    def image_files(self) -> list[Path]:
        return self.image.files() if isinstance(self.image, Case) else []

    def drawing_files(self) -> list[Path]:
        return [*(Case(self.id, self.mask).files() if self.mask else []), *([self.xml] if self.xml else [])]

    @property
    def is_drawn(self) -> bool:
        return bool(self.mask or self.xml) or isinstance(self.image, int)

    def read_scan(self) -> Scan:
        return _phantom(self.image).scan if isinstance(self.image, int) else read_case(self.image)

    def read_drawing(self, grid: Grid) -> tuple[np.ndarray, Drawing]:
        """Instance labels on the scan's grid, and what they show."""
        if isinstance(self.image, int):
            return _phantom_drawing(_phantom(self.image))
        if self.xml:
            labels, nodules, ignored = read_consensus(self.xml, grid, self.min_readers)
            return labels, Drawing(nodules, ignored)
        assert self.mask is not None
        with naming(self.mask):
            volume = open_volume(self.mask)
            if not volume.grid.axial().matches(grid.axial()):
                raise DataError(f"{self.id}: the mask {self.mask.name} is on another grid than its image. Resample it.")
            mask = grid.from_axial(volume.grid.to_axial(volume.read()))
        return read_instances(mask, self.instances, grid, self.id)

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
            marks = Marks(drawing.instances, drawing.ignored)
        else:
            marks = match_instances(drawing, self.nodules, self.id)
        return replace(marks, ignored=self.ignored + marks.ignored)

    def load(self) -> LabelledScan:
        scan = self.read_scan()
        labels, drawing = self.read_drawing(scan.grid) if self.is_drawn else (None, None)
        marks = self.marks(scan.grid, drawing)
        return LabelledScan(scan, None if labels is None else marks.relabelled(labels), marks.nodules, marks.ignored)


@dataclass(frozen=True)
class Dataset:
    records: list[Record]
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _phantom(seed: int) -> Phantom:
    diameters = tuple(np.random.default_rng(seed).uniform(5, 12, 2))
    return make_phantom(seed, diameters, extent_mm=(56, 64, 96), spacing_zyx=(1.5, 0.9, 0.9))


def _phantom_drawing(phantom: Phantom) -> tuple[np.ndarray, Drawing]:
    marks = enumerate(zip(phantom.centers_mm.tolist(), phantom.diameters_mm.tolist()), 1)
    nodules = [Annotation(tuple(centre), diameter, label, {"type": "solid"}) for label, (centre, diameter) in marks]
    return phantom.labels, Drawing(tuple(nodules))


def phantom_dataset(count: int) -> Dataset:
    return Dataset([Record(f"phantom-{seed}", seed) for seed in range(count)])
