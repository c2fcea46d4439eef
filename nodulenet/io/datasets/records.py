"""A training case before it is read, and after."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from nodulenet.errors import DataError
from nodulenet.io.cases import Case
from nodulenet.io.datasets.instances import match_instances
from nodulenet.io.datasets.lidc_xml import read_consensus
from nodulenet.io.marks import Annotation
from nodulenet.io.scans import naming, read_case
from nodulenet.io.volumes import open_volume
from nodulenet.phantom import make_phantom
from nodulenet.scan import Scan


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
    min_readers: int = 3
    patient: str | None = None
    split: str | None = None
    fold: int | None = None

    def files(self) -> list[Path]:
        images = self.image.files() if isinstance(self.image, Case) else []
        return [*images, *(Case(self.id, self.mask).files() if self.mask else []), *([self.xml] if self.xml else [])]

    def load(self) -> LabelledScan:
        if isinstance(self.image, int):
            return _load_phantom(self.image)
        scan = read_case(self.image)
        if self.xml:
            return LabelledScan(scan, *read_consensus(self.xml, scan.grid, self.min_readers))
        nodules = self.nodules or ()
        for nodule in nodules:
            if not scan.grid.contains(nodule.center_mm):
                raise DataError(
                    f"{self.id}: the nodule at {nodule.place} is outside the scan. "
                    "Positions must be LPS; for a MONAI datalist, check data.box_frame."
                )
        if self.mask is None:
            return LabelledScan(scan, None, tuple(replace(nodule, label=None) for nodule in nodules), self.ignored)
        mask = self._read_mask(self.mask, scan)
        labels, nodules, unlisted = match_instances(mask, self.instances, scan.grid, self.nodules, self.id)
        return LabelledScan(scan, labels, nodules, self.ignored + unlisted)

    def _read_mask(self, path: Path, scan: Scan) -> np.ndarray:
        with naming(path):
            volume = open_volume(path)
            if not volume.grid.axial().matches(scan.grid.axial()):
                raise DataError(f"{self.id}: the mask {path.name} is on another grid than its image. Resample it.")
            return scan.grid.from_axial(volume.grid.to_axial(volume.read()))


@dataclass(frozen=True)
class Dataset:
    records: list[Record]
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _load_phantom(seed: int) -> LabelledScan:
    diameters = tuple(np.random.default_rng(seed).uniform(5, 12, 2))
    phantom = make_phantom(seed, diameters, extent_mm=(56, 64, 96), spacing_zyx=(1.5, 0.9, 0.9))
    marks = enumerate(zip(phantom.centers_mm.tolist(), diameters), 1)
    nodules = tuple(Annotation(tuple(centre), float(diameter), label, "solid") for label, (centre, diameter) in marks)
    return LabelledScan(phantom.scan, phantom.labels, nodules, ())


def phantom_dataset(count: int) -> Dataset:
    return Dataset([Record(f"phantom-{seed}", seed) for seed in range(count)])
