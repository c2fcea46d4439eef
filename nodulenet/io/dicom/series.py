"""Choosing the best axial chest CT among a study's series."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from nodulenet.errors import ScanError
from nodulenet.io.dicom.files import DicomFile
from nodulenet.io.dicom.frames import Frame, frames_of
from nodulenet.io.dicom.stack import normal_of, split_by_geometry

_CHEST = re.compile(r"chest|thora|lung|pulm|torax", re.IGNORECASE)
_ELSEWHERE = re.compile(r"head|brain|skull|neck|abd|pelvi|liver|extrem|spine", re.IGNORECASE)
_PROJECTION = re.compile(r"(?<![a-z])(mip|minip|maximum)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Series:
    uid: str
    description: str
    frames: list[Frame]
    left_out: int  # slices of another size or orientation

    def __str__(self) -> str:
        return f"series {self.uid} ('{self.description}', {len(self.frames)} slices)"

    def merit(self) -> tuple[float, ...]:
        """Larger is better, and earlier entries count first."""
        first = self.frames[0]
        normal = normal_of(first)
        heights = np.unique(np.round([frame.position @ normal for frame in self.frames], 1))
        length = heights[-1] - heights[0]
        step = length / max(len(heights) - 1, 1)
        kind = first.file.text("ImageType")
        body = f"{first.file.text('BodyPartExamined')} {self.description}"
        names = [self.description, first.file.text("BodyPartExamined")]
        elsewhere = next(
            (not _CHEST.search(name) for name in names if _CHEST.search(name) or _ELSEWHERE.search(name)), False
        )
        return (
            len(heights) >= 8,
            not _PROJECTION.search(f"{kind} {body}"),
            abs(normal[2]) > 0.8,
            not elsewhere,
            min(length, 200) // 50,
            np.linalg.norm(first.steps[1]) * first.shape[1] >= 260,  # not a field cut to the heart
            -round(max(step, 1.0), 1),
            "DERIVED" not in kind,
            bool(_CHEST.search(self.description)),
            length,
        )


def group_by(files: list[DicomFile], *keywords: str) -> dict[tuple[str, ...], list[DicomFile]]:
    groups = defaultdict(list)
    for file in files:
        groups[tuple(file.text(keyword) for keyword in keywords)].append(file)
    return dict(sorted(groups.items()))


def _is_ct_slice(file: DicomFile) -> bool:
    kind = file.text("ImageType")
    is_capture = (
        file.text("SOPClassUID").startswith("1.2.840.10008.5.1.4.1.1.7") and "ImagePositionPatient" not in file.header
    )
    return file.text("Modality") == "CT" and "LOCALIZER" not in kind and "SCREEN SAVE" not in kind and not is_capture


def _series(uid: str, files: list[DicomFile]) -> Series:
    frames = [frame for file in files for frame in frames_of(file)]
    largest = split_by_geometry(frames)[0]
    return Series(uid, files[0].text("SeriesDescription"), largest, len(frames) - len(largest))


def choose_series(files: list[DicomFile]) -> tuple[Series, list[str], list[str]]:
    """The best series of one study, with warnings and notes about the choice."""
    groups = group_by([file for file in files if _is_ct_slice(file)], "SeriesInstanceUID")
    if not groups:
        modalities = sorted({file.text("Modality") or "unknown" for file in files})
        found = "only scouts or reports" if "CT" in modalities else f"modality {', '.join(modalities)}"
        raise ScanError(f"it holds no CT slices, but {found}. Give a chest CT.")
    usable, problems = [], []
    for (uid,), members in groups.items():
        try:
            usable.append(_series(uid, members))
        except ScanError as error:
            problems.append(error)
    if not usable:
        raise problems[0]
    best = max(usable, key=Series.merit)
    warnings = [f"Another series was passed over: {problem}" for problem in problems]
    if best.left_out:
        warnings.append(f"{best.left_out} images of the series have another size or orientation, and were left out.")
    count = len(group_by(files, "SeriesInstanceUID"))
    return best, warnings, [f"Of {count} series, {best} was used; --series chooses another."] if count > 1 else []
