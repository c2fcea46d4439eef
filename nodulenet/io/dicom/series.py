"""Choosing the best axial chest CT among a study's series."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nodulenet.core.errors import ScanError, quoted
from nodulenet.io.dicom.files import DicomFile, group_by
from nodulenet.io.dicom.frames import Frame, frames_of, heights_of
from nodulenet.io.dicom.stack import parallel_groups

_CHEST = re.compile(r"chest|thora|lung|pulm|torax", re.IGNORECASE)
_ELSEWHERE = re.compile(
    r"head|brain|skull|sinus|orbit|dental|neck|abd|pelvi|liver|extrem|spine|knee|ankle|elbow|wrist", re.IGNORECASE
)
_PROJECTION = re.compile(r"(?<![a-z])(mip|minip|maximum)(?![a-z])", re.IGNORECASE)
_SPECTRAL_MAP = re.compile(
    r"(?<![a-z])(iodine|iod|vnc|vue|virtual|mat_\w+|material|z_?eff|eff(ective)?[ _-]?z|eff_atomic_num|"
    r"electron[ _]?density|rho|pbv|subtraction)(?![a-z])",
    re.IGNORECASE,
)
_HOUNSFIELD_UNITS = ("", "HU", "US", "HU_MOD", "HOUNSFIELD", "HOUNSFIELD UNIT", "HOUNSFIELD UNITS", "HOUNSFIELDUNITS")
# Where UIDs do not say which files are one series, these do.
_SAME_SERIES = ("SeriesDescription", "ConvolutionKernel", "ImageType", "RescaleType")
_SECONDARY_CAPTURE_CLASS = "1.2.840.10008.5.1.4.1.1.7"

_HEIGHT_DECIMALS = 1  # in mm
_FEWEST_SLICES = 8
_AXIAL_COSINE = 0.8  # between a slice's normal and the body's axis
_CHEST_LENGTH_MM = 200
_LENGTH_CLASS_MM = 50
_WIDE_FIELD_MM = 260
_THIN_ENOUGH_MM = 1.0
_COVER_MARGIN_MM = 10
_LEAST_LUNG_LITRES = 0.1
_ENOUGH_LUNG_SHARE = 0.75  # of the most that any series holds
_MOST_STRAY_FILES = 2  # A series of no more whole files is a picture, and holds no lung to speak of.


class Fitness(NamedTuple):
    """Whether a series can be searched at all. Here and in `Preference`, larger is better, and earlier counts first."""

    is_volume: bool
    is_in_hounsfield_units: bool
    is_no_projection: bool
    is_conventional: bool
    is_axial: bool


class Preference(NamedTuple):
    """Which of the series that are equally fit is best for finding nodules."""

    is_not_named_elsewhere: bool
    length_class: float  # All that are as long as a chest are alike.
    has_wide_field: bool  # not one cut to the heart
    thinness: float  # down to 1 mm
    is_original: bool
    is_named_chest: bool
    length_mm: float


@dataclass(frozen=True, eq=False)
class Series:
    """The parallel slices of one series."""

    uid: str
    description: str
    frames: list[Frame]
    left_out: int  # images of another orientation, or slices with no position

    def __str__(self) -> str:
        return f"the series of {len(self.frames)} slices {quoted(f'{self.uid} {self.description}'.strip())}"

    @cached_property
    def heights(self) -> np.ndarray:
        """The distinct heights of its slices in mm, ascending."""
        return np.unique(heights_of(self.frames).round(_HEIGHT_DECIMALS))

    def fitness(self) -> Fitness:
        """How fit it is to be searched, by its first slice's header and its length."""
        first = self.frames[0]
        names = f"{first.file.text('ImageType')} {self.description}"
        return Fitness(
            is_volume=len(self.heights) >= _FEWEST_SLICES,
            is_in_hounsfield_units=first.unit in _HOUNSFIELD_UNITS,
            is_no_projection=not _PROJECTION.search(names),
            is_conventional=first.unit not in ("US", "HU_MOD") and not _SPECTRAL_MAP.search(names),
            is_axial=abs(first.normal[2]) > _AXIAL_COSINE,
        )

    def preference(self) -> Preference:
        """How good it is for finding nodules, by its names and geometry."""
        first = self.frames[0]
        length = float(np.ptp(self.heights))
        step_mm = length / max(len(self.heights) - 1, 1)
        names = (self.description, first.file.text("BodyPartExamined"))
        return Preference(
            is_not_named_elsewhere=not is_named_elsewhere(*names),
            length_class=min(length, _CHEST_LENGTH_MM) // _LENGTH_CLASS_MM,
            has_wide_field=first.width_mm >= _WIDE_FIELD_MM,
            thinness=-round(max(step_mm, _THIN_ENOUGH_MM), _HEIGHT_DECIMALS),
            is_original="DERIVED" not in first.file.text("ImageType"),
            is_named_chest=bool(_CHEST.search(self.description)),
            length_mm=length,
        )

    def covers(self, heights: np.ndarray) -> np.ndarray:
        """For each of some heights in mm, whether it lies within the series or close to its ends."""
        return (heights > self.heights[0] - _COVER_MARGIN_MM) & (heights < self.heights[-1] + _COVER_MARGIN_MM)

    def has_stretch_of(self, other: "Series") -> bool:
        """Whether each covers all of the other."""
        return bool(self.covers(other.heights).all() and other.covers(self.heights).all())


@dataclass(frozen=True)
class Choice:
    """The series to read, and what to tell the user of it."""

    series: Series
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    is_partial: bool  # Another series holds lung that this one does not.


class _Groups(NamedTuple):
    series: list[list[DicomFile]]
    pooled: list[DicomFile]  # those that were put together though each has a series UID of its own


class _Unusable(NamedTuple):
    error: ScanError
    may_hold_lung: bool


def is_named_elsewhere(*names: str) -> bool:
    """Whether the first of these descriptions to name a part of the body names another than the chest."""
    named = [name for name in names if _CHEST.search(name) or _ELSEWHERE.search(name)]
    return bool(named) and not _CHEST.search(named[0])


def is_ct_slice(file: DicomFile) -> bool:
    """Whether a file is a CT image, and neither a scout nor a picture of a screen."""
    sop_class = file.text("SOPClassUID")
    modality = file.text("Modality")
    kind = file.text("ImageType")
    is_ct = modality == "CT" or (not modality and file.has_ct_class)
    is_image = file.has_ct_class or "Rows" in file.header or not sop_class
    is_scout = "LOCALIZER" in kind
    is_capture = sop_class.startswith(_SECONDARY_CAPTURE_CLASS) and not _has_position(file)
    return is_ct and is_image and not (is_scout or is_capture or "SCREEN SAVE" in kind)


def _has_position(file: DicomFile) -> bool:
    return bool(file.text("ImagePositionPatient")) or "PerFrameFunctionalGroupsSequence" in file.header


def _size(file: DicomFile) -> tuple[str, str]:
    return file.text("Rows"), file.text("Columns")


def _series(uid: str, files: list[DicomFile]) -> Series:
    placed = [file for file in files if _has_position(file) or not file.header.has_pixels] or files
    frames = [frame for file in placed for frame in frames_of(file)]
    largest = parallel_groups(frames)[0]
    size = _size(placed[0])
    # A picture of another size, such as a dose page, was never a slice.
    unplaced = [file for file in files if _size(file) == size and not _has_position(file)]
    left_out = len(frames) - len(largest) + len(unplaced)
    return Series(uid, placed[0].text("SeriesDescription"), largest, left_out)


def _is_lone_slice(files: list[DicomFile]) -> bool:
    return len(files) == 1 and files[0].frame_count == 1 and _has_position(files[0])


def _grouped(files: list[DicomFile]) -> _Groups:
    """The files of each series, also where their UIDs are blank or all differ."""
    by_uid = group_by(files, "SeriesInstanceUID")
    blank = by_uid.pop(("",), [])
    groups = []
    lone = []
    for members in by_uid.values():
        if _is_lone_slice(members):
            lone += members
        else:
            groups.append(members)

    keywords = list(_SAME_SERIES)
    numbers = {file.text("SeriesNumber") for file in lone}
    if len(numbers) < len(lone):  # Otherwise each file has a number of its own too.
        keywords.append("SeriesNumber")
    pools = list(group_by(lone, *keywords).values())
    groups += pools
    groups += group_by(blank, *_SAME_SERIES, "SeriesNumber").values()
    pooled = [file for pool in pools if len(pool) > 1 for file in pool]
    return _Groups(groups, pooled)


def _with_most_lung(rivals: list[Series]) -> tuple[Series, list[Series]]:
    """The best series, and those that hold lung beyond it.

    Names and lengths may be blank or wrong, so series that cover other stretches are told apart by their lungs.
    """
    stretches: list[Series] = []  # the preferred one of each
    for series in sorted(rivals, key=Series.preference, reverse=True):
        if not any(series.has_stretch_of(other) for other in stretches):
            stretches.append(series)
    if len(stretches) == 1:
        return stretches[0], []

    from nodulenet.io.dicom.lung_content import lung_content

    contents = {}
    for series in stretches:
        with suppress(ScanError):  # If it is chosen, reading it says what is wrong.
            contents[series] = lung_content(series.frames)
    most_litres = max((content.litres for content in contents.values()), default=0)

    def may_hold_enough(series: Series) -> bool:
        if most_litres < _LEAST_LUNG_LITRES or series not in contents:
            return True
        return contents[series].litres >= _ENOUGH_LUNG_SHARE * most_litres

    best = next(series for series in stretches if may_hold_enough(series))
    beyond = [series for series, content in contents.items() if not best.covers(content.heights).all()]
    return best, beyond


def _usable_series(groups: list[list[DicomFile]]) -> tuple[list[Series], list[_Unusable]]:
    """The series whose slices can be placed, and what is wrong with the others."""
    usable = []
    unusable = []
    for members in groups:
        try:
            usable.append(_series(members[0].text("SeriesInstanceUID"), members))
        except ScanError as error:
            is_truncated = not all(file.header.has_pixels for file in members)
            unusable.append(_Unusable(error, may_hold_lung=len(members) > _MOST_STRAY_FILES or is_truncated))
    return usable, unusable


def choose_series(files: list[DicomFile]) -> Choice:
    """The best series of one study, with warnings and notes about the choice."""
    groups = _grouped([file for file in files if is_ct_slice(file)])
    if not groups.series:
        modalities = sorted({file.text("Modality") or "unknown" for file in files})
        found = "only scouts or reports" if "CT" in modalities else f"modality {', '.join(modalities)}"
        raise ScanError(f"it holds no CT slices, but {found}. Give a chest CT.")
    usable, unusable = _usable_series(groups.series)
    if not usable:
        raise unusable[0].error
    fittest = max(series.fitness() for series in usable)
    best, beyond = _with_most_lung([series for series in usable if series.fitness() == fittest])
    if not fittest.is_in_hounsfield_units:
        unit = best.frames[0].unit
        raise ScanError(f"its RescaleType is '{unit}': a map, not Hounsfield units. Give the conventional series.")

    warnings = [f"Lung beyond this series was not searched: it is in {series}." for series in beyond]
    if not fittest.is_no_projection:
        warnings.append("The series seems to be an intensity projection: nodules may be missed, and sizes are wrong.")
    for other in unusable:
        if other.may_hold_lung:
            warnings.append(f"Another series was passed over: {quoted(other.error)}")
    if best.left_out:
        warnings.append(
            f"{best.left_out} images of the series have another orientation or no position; they were left out."
        )
    if best.frames[0].file in groups.pooled:
        warnings.append(
            "Each file has its own SeriesInstanceUID; files that are otherwise alike were read as one series."
        )

    no_slices = [file for file in files if not is_ct_slice(file)]
    count = len(groups.series) + len(group_by(no_slices, "SeriesInstanceUID"))
    notes = (f"Of {count} series, {best} was used.",) if count > 1 else ()
    return Choice(best, tuple(warnings), notes, is_partial=bool(beyond))
