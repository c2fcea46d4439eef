"""Choosing the best axial chest CT among a study's series."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nodulenet.base.errors import ScanError, quoted
from nodulenet.io.dicom.files import DicomFile, group_by
from nodulenet.io.dicom.frames import Frame, frames_of, heights_of
from nodulenet.io.dicom.stack import parallel_groups

LUNG_LEFT_OUT = "Lung beyond this series was not searched"
_CHEST = re.compile(r"chest|thora|lung|pulm|torax", re.IGNORECASE)
_ELSEWHERE = re.compile(r"head|brain|skull|neck|abd|pelvi|liver|extrem|spine", re.IGNORECASE)
_PROJECTION = re.compile(r"(?<![a-z])(mip|minip|maximum)(?![a-z])", re.IGNORECASE)
_SPECTRAL_MAP = re.compile(
    r"(?<![a-z])(iodine|iod|vnc|vue|virtual|mat_\w+|material|z_?eff|eff(ective)?[ _-]?z|eff_atomic_num|"
    r"electron[ _]?density|rho|pbv|subtraction)(?![a-z])",
    re.IGNORECASE,
)
_HOUNSFIELD_UNITS = ("", "HU", "US", "HU_MOD", "HOUNSFIELD", "HOUNSFIELD UNIT", "HOUNSFIELD UNITS", "HOUNSFIELDUNITS")
# Where UIDs do not say which files are one series, these do.
_SAME_SERIES = ("SeriesDescription", "ConvolutionKernel", "ImageType", "RescaleType")


class Fitness(NamedTuple):
    """Whether a series can be searched at all. Here and in `Preference`, larger is better, and earlier counts first."""

    is_volume: bool
    is_in_hounsfield_units: bool
    is_no_projection: bool
    is_conventional: bool
    is_axial: bool


class Preference(NamedTuple):
    is_not_named_elsewhere: bool
    length_class: float  # All that are as long as a chest are alike.
    has_wide_field: bool  # not one cut to the heart
    thinness: float  # down to 1 mm
    is_original: bool
    is_named_chest: bool
    length_mm: float


@dataclass(frozen=True, eq=False)
class Series:
    uid: str
    description: str
    frames: list[Frame]
    left_out: int  # images of another orientation, or slices with no position

    def __str__(self) -> str:
        return f"the series of {len(self.frames)} slices {quoted(f'{self.uid} {self.description}'.strip())}"

    @cached_property
    def heights(self) -> np.ndarray:
        return np.unique(heights_of(self.frames).round(1))

    def fitness(self) -> Fitness:
        first = self.frames[0]
        names = f"{first.file.text('ImageType')} {self.description}"
        return Fitness(
            is_volume=len(self.heights) >= 8,
            is_in_hounsfield_units=first.unit in _HOUNSFIELD_UNITS,
            is_no_projection=not _PROJECTION.search(names),
            is_conventional=first.unit not in ("US", "HU_MOD") and not _SPECTRAL_MAP.search(names),
            is_axial=abs(first.normal[2]) > 0.8,
        )

    def preference(self) -> Preference:
        first = self.frames[0]
        length = float(np.ptp(self.heights))
        names = (self.description, first.file.text("BodyPartExamined"))
        named = [name for name in names if _CHEST.search(name) or _ELSEWHERE.search(name)]
        return Preference(
            is_not_named_elsewhere=not named or bool(_CHEST.search(named[0])),
            length_class=min(length, 200) // 50,
            has_wide_field=first.width_mm >= 260,
            thinness=-round(max(length / max(len(self.heights) - 1, 1), 1.0), 1),
            is_original="DERIVED" not in first.file.text("ImageType"),
            is_named_chest=bool(_CHEST.search(self.description)),
            length_mm=length,
        )

    def covers(self, heights: np.ndarray) -> np.ndarray:
        return (heights > self.heights[0] - 10) & (heights < self.heights[-1] + 10)


def is_ct_slice(file: DicomFile) -> bool:
    kind = file.text("ImageType")
    is_capture = file.text("SOPClassUID").startswith("1.2.840.10008.5.1.4.1.1.7") and not _has_position(file)
    is_ct = file.text("Modality") == "CT" or (not file.text("Modality") and file.has_ct_class)
    is_image = file.has_ct_class or "Rows" in file.header or not file.text("SOPClassUID")
    return is_ct and is_image and "LOCALIZER" not in kind and "SCREEN SAVE" not in kind and not is_capture


def _has_position(file: DicomFile) -> bool:
    return bool(file.text("ImagePositionPatient")) or "PerFrameFunctionalGroupsSequence" in file.header


def _series(uid: str, files: list[DicomFile]) -> Series:
    placed = [file for file in files if _has_position(file) or not file.header.has_pixels] or files
    frames = [frame for file in placed for frame in frames_of(file)]
    largest = parallel_groups(frames)[0]
    size = placed[0].text("Rows"), placed[0].text("Columns")
    # A picture of another size, such as a dose page, was never a slice.
    unplaced = [file for file in files if (file.text("Rows"), file.text("Columns")) == size and not _has_position(file)]
    return Series(uid, placed[0].text("SeriesDescription"), largest, len(frames) - len(largest) + len(unplaced))


def _grouped(files: list[DicomFile]) -> tuple[list[list[DicomFile]], list[DicomFile]]:
    """The files of each series; and those that were put together though each has a series UID of its own."""
    by_uid = group_by(files, "SeriesInstanceUID")
    blank = by_uid.pop(("",), [])
    lone = [own[0] for own in by_uid.values() if len(own) == 1 and own[0].frame_count == 1 and _has_position(own[0])]
    groups = [own for own in by_uid.values() if len(own) > 1 or own[0] not in lone]
    numbers = {file.text("SeriesNumber") for file in lone}
    pooled = list(group_by(lone, *_SAME_SERIES, *["SeriesNumber"] * (len(numbers) < len(lone))).values())
    groups += [*pooled, *group_by(blank, *_SAME_SERIES, "SeriesNumber").values()]
    return groups, [file for own in pooled if len(own) > 1 for file in own]


def _with_most_lung(rivals: list[Series]) -> tuple[Series, list[str]]:
    """Names and lengths may be blank or wrong, so series that cover other stretches are told apart by their lungs."""
    stretches: list[Series] = []  # the preferred one of each
    for series in sorted(rivals, key=Series.preference, reverse=True):
        if not any(s.covers(series.heights).all() and series.covers(s.heights).all() for s in stretches):
            stretches.append(series)
    if len(stretches) == 1:
        return stretches[0], []

    from nodulenet.io.dicom.lung_content import lung_content

    contents = {}
    for series in stretches:
        with suppress(ScanError):  # If it is chosen, reading it says what is wrong.
            contents[series] = lung_content(series.frames)
    most = max((content.litres for content in contents.values()), default=0)
    best = next(s for s in stretches if most < 0.1 or s not in contents or contents[s].litres >= 0.75 * most)
    beyond = [series for series, content in contents.items() if not best.covers(content.heights).all()]
    return best, [f"{LUNG_LEFT_OUT}: it is in {series}." for series in beyond]


def choose_series(files: list[DicomFile]) -> tuple[Series, list[str], list[str]]:
    """The best series of one study, with warnings and notes about the choice."""
    groups, pooled = _grouped([file for file in files if is_ct_slice(file)])
    if not groups:
        modalities = sorted({file.text("Modality") or "unknown" for file in files})
        found = "only scouts or reports" if "CT" in modalities else f"modality {', '.join(modalities)}"
        raise ScanError(f"it holds no CT slices, but {found}. Give a chest CT.")
    usable = []
    problems = []
    for members in groups:
        try:
            usable.append(_series(members[0].text("SeriesInstanceUID"), members))
        except ScanError as error:
            problems.append((error, len(members) > 2 or not all(file.header.has_pixels for file in members)))
    if not usable:
        raise problems[0][0]
    fittest = max(series.fitness() for series in usable)
    best, warnings = _with_most_lung([series for series in usable if series.fitness() == fittest])
    if not fittest.is_in_hounsfield_units:
        unit = best.frames[0].unit
        raise ScanError(f"its RescaleType is '{unit}': a map, not Hounsfield units. Give the conventional series.")
    if not fittest.is_no_projection:
        warnings.append("The series seems to be an intensity projection: nodules may be missed, and sizes are wrong.")
    warnings += [
        f"Another series was passed over: {quoted(error)}" for error, may_hold_lung in problems if may_hold_lung
    ]
    if best.left_out:
        warnings.append(
            f"{best.left_out} images of the series have another orientation or no position; they were left out."
        )
    if best.frames[0].file in pooled:
        warnings.append(
            "Each file has its own SeriesInstanceUID; files that are otherwise alike were read as one series."
        )
    count = len(groups) + len(group_by([file for file in files if not is_ct_slice(file)], "SeriesInstanceUID"))
    return best, warnings, [f"Of {count} series, {best} was used."] if count > 1 else []
