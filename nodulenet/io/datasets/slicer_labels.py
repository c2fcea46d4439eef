"""3D Slicer's segmentations: NRRD files with named segments, in one layer or in several that may overlap."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nodulenet.core.errors import DataError
from nodulenet.core.scan import Grid
from nodulenet.io.datasets.choosing import Label
from nodulenet.io.datasets.instances import Drawing
from nodulenet.io.datasets.segments import lesions_of, on_scan
from nodulenet.io.itk_files import nrrd_keys, read_layers
from nodulenet.io.scans import naming


class _Segment(NamedTuple):
    label: Label
    layer: int
    value: int | None  # Before Slicer 4.11, each segment had a layer to itself.


def _segments(path: Path) -> list[_Segment]:
    with naming(path):
        keys = nrrd_keys(path)
    segments = []
    for index in takewhile(lambda index: {f"Segment{index}_ID", f"Segment{index}_Name"} & keys.keys(), count()):
        layer, value = keys.get(f"Segment{index}_Layer", str(index)), keys.get(f"Segment{index}_LabelValue")
        if not (layer + (value or "")).isdecimal():
            raise DataError(f"{path}: the layer or the value of its segment {index} is not a number. Save it again.")
        label = Label(int(value or index + 1), keys.get(f"Segment{index}_Name", ""))
        segments.append(_Segment(label, int(layer), int(value) if value else None))
    return segments


def segment_labels(path: Path) -> list[Label]:
    """From the header alone. None for any other mask."""
    return [segment.label for segment in _segments(path)] if path.suffix.lower() in (".nrrd", ".nhdr") else []


@dataclass(frozen=True)
class SlicerLabels:
    """The segments of one file that fit the pattern; with none, all."""

    path: Path
    pattern: str | None

    def _masks(self, grid: Grid) -> Iterator[tuple[str, np.ndarray]]:
        with naming(self.path):
            layers, own = read_layers(self.path)
        for label, layer, value in _segments(self.path):
            if not layers.any() or not (self.pattern is None or label.fits(self.pattern)):
                continue
            if layer >= len(layers):
                raise DataError(f"{self.path}: the segment {label} is in a layer that the file lacks. Save it again.")
            segment = layers[layer] != 0 if value is None else layers[layer] == value
            if not segment.any():  # such as a false mark that was erased
                continue
            if (
                not grid.contains(own.to_world(np.argwhere(segment).mean(0) + 0.5))
                or not (mask := on_scan(segment, own, grid)).any()
            ):
                raise DataError(
                    f"{self.path}: the segment {label} lies outside its scan. Check that they belong together."
                )
            yield f"{self.path}: the segment {label}", mask

    def read(self, grid: Grid, read_hu: Callable[[], np.ndarray]) -> tuple[np.ndarray, Drawing]:
        """Instance labels `[D, H, W]` on the scan's grid, and what they show."""
        return lesions_of(self._masks(grid), grid, read_hu)
