"""What costly steps gave, kept by the digest of their inputs. A file that is damaged or missing is made again."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import Field
from zlib_ng import zlib_ng

from nodulenet.core.anatomy import SHARE_STEPS, Anatomy
from nodulenet.core.errors import DataError
from nodulenet.core.files import replacing
from nodulenet.core.nodule import Point
from nodulenet.core.records import StoredFields, VersionedFile
from nodulenet.core.scan import Grid
from nodulenet.followup.alignment import Alignment
from nodulenet.followup.probes import Place, Probe, Visibility
from nodulenet.followup.thumbnail import Thumbnail
from nodulenet.reporting.results.records import StoredNodule

_ARRAYS_VERSION = 1
_FAST_LEVEL = 2  # of zlib's levels
_SAME_PLACE_MM = 2.0
_SAME_PLACE_SHARE = 0.25  # of the diameter
_SAME_SIZE_RATIO = 1.5
Arrays = dict[str, np.ndarray]


class StoredProbe(StoredFields):
    """A probe, with the place that it was made at."""

    center_mm: Point
    diameter_mm: float
    visibility: Annotated[Visibility, Field(alias="sight")]
    nodule: StoredNodule | None
    passes_low_threshold: Annotated[bool, Field(alias="is_half_believed")]
    model_sha256: str | None = None  # Releases before 0.4 did not say, and may have used another than the detection's.

    def serves(self, place: Place) -> bool:
        """A stroke of a reader's brush moves a nodule's place too little to look again."""
        smaller, larger = sorted((self.diameter_mm, place.diameter_mm))
        reach_mm = max(_SAME_PLACE_MM, _SAME_PLACE_SHARE * smaller)
        return math.dist(self.center_mm, place.center_mm) < reach_mm and larger <= _SAME_SIZE_RATIO * smaller


class ProbeLog(VersionedFile):
    """Those of one detection."""

    version: int = 1
    probes: tuple[StoredProbe, ...] = ()


def _grid_arrays(grid: Grid) -> Arrays:
    return {"origin": grid.origin, "steps": grid.steps, "shape": np.array(grid.shape)}


def _grid_in(arrays: Arrays) -> Grid:
    return Grid(tuple(arrays["shape"].tolist()), arrays["origin"], arrays["steps"])


class CaseCache:
    """That of one case. `key` is a detection's. A full disk costs only the time to make a thing again."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _save(self, name: str, arrays: Arrays) -> None:
        versioned = {key: np.ascontiguousarray(value) for key, value in arrays.items()}
        content = safetensors.numpy.save(versioned | {"version": np.array([_ARRAYS_VERSION])})
        with suppress(OSError), replacing(self.folder / name) as partial:
            partial.write_bytes(zlib_ng.compress(content, _FAST_LEVEL))

    def _load(self, name: str) -> Arrays | None:
        try:
            arrays = safetensors.numpy.load(zlib_ng.decompress((self.folder / name).read_bytes()))
        except (OSError, zlib_ng.error, safetensors.SafetensorError):  # type: ignore[misc]
            return None
        return arrays if arrays["version"] == _ARRAYS_VERSION else None

    def save_anatomy(self, key: str, anatomy: Anatomy) -> None:
        """Its shares, as bytes."""
        shares = {"lungs": anatomy.lungs} | ({} if anatomy.heights is None else {"heights": anatomy.heights})
        arrays = {name: (values * SHARE_STEPS + 0.5).astype(np.uint8) for name, values in shares.items()}
        self._save(f"anatomy-{key}", arrays | {"cell_mm": np.array([anatomy.cell_mm])})

    def anatomy(self, key: str, grid: Grid) -> Anatomy | None:
        """Of the scan on `grid`."""
        if (arrays := self._load(f"anatomy-{key}")) is None:
            return None
        shares = {
            name: arrays[name].astype(np.float32) / SHARE_STEPS for name in ("lungs", "heights") if name in arrays
        }
        return Anatomy(grid, float(arrays["cell_mm"][0]), shares["lungs"], shares.get("heights"))

    def save_thumbnail(self, key: str, thumbnail: Thumbnail) -> None:
        """It outlasts the scan's images, so that a later scan can still be compared with this one."""
        self._save(f"sketch-{key}", {"hu": thumbnail.hu, "is_lung": thumbnail.is_lung, **_grid_arrays(thumbnail.cells)})

    def thumbnail(self, key: str) -> Thumbnail | None:
        """As it was saved."""
        arrays = self._load(f"sketch-{key}")
        return Thumbnail(arrays["hu"], arrays["is_lung"], _grid_in(arrays)) if arrays else None

    def save_alignment(self, earlier_key: str, key: str, alignment: Alignment) -> None:
        """From another case's detection to one of this case."""
        arrays = {"field": alignment.field.astype(np.float16), "matrix": alignment.matrix, "offset": alignment.offset}
        arrays |= {"agreement": np.array([alignment.agreement]), **_grid_arrays(alignment.cells)}
        self._save(f"alignment-{earlier_key}-{key}", arrays)

    def alignment(self, earlier_key: str, key: str) -> Alignment | None:
        """As it was saved."""
        if (arrays := self._load(f"alignment-{earlier_key}-{key}")) is None:
            return None
        field = arrays["field"].astype(np.float32)
        return Alignment(_grid_in(arrays), field, arrays["matrix"], arrays["offset"], float(arrays["agreement"][0]))

    def _probe_log(self, key: str) -> ProbeLog:
        with suppress(DataError):
            return ProbeLog.read(self.folder / f"probes-{key}.json") or ProbeLog()
        return ProbeLog()

    def probes(self, key: str, places: Sequence[Place], model_sha256: str | None) -> list[Probe | None]:
        """For each place, what that model found there, if it has looked."""
        stored = [probe for probe in self._probe_log(key).probes if probe.model_sha256 == model_sha256]
        found: list[Probe | None] = []
        for place in places:
            serving = [probe for probe in stored if probe.serves(place)]
            nearest = min(serving, key=lambda probe: math.dist(probe.center_mm, place.center_mm), default=None)
            found.append(Probe(nearest.visibility, nearest.nodule, nearest.passes_low_threshold) if nearest else None)
        return found

    def add_probes(self, key: str, places: Sequence[Place], probes: Sequence[Probe], model_sha256: str | None) -> None:
        """One for each place."""
        added = [
            StoredProbe(**place._asdict(), **vars(probe), model_sha256=model_sha256)
            for place, probe in zip(places, probes)
        ]
        with suppress(OSError):
            ProbeLog(probes=(*self._probe_log(key).probes, *added)).write(self.folder / f"probes-{key}.json")
