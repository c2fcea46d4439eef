"""The LIDC readers' outlines and ratings as DICOM objects (Fedorov et al., Medical Physics 2020).

Each reader's outline of each nodule is a segmentation, and its ratings are a structured report.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nodulenet.core.scan import Grid
from nodulenet.io.datasets.consensus import Consensus, Outline, consensus_of
from nodulenet.io.datasets.dicom_labels import DicomLabels
from nodulenet.io.dicom.files import Location, parse, text_of

if TYPE_CHECKING:
    from pydicom import Dataset

_DESCRIPTION = re.compile(r"(?:Segmentation of )?(Nodule \d+ - Annotation .+?)(?: evaluations)?")
_CONCEPTS = {
    "C45992": "subtlety",
    "C3672": "calcification",
    "C28749": "spiculation",
    "C41144": "texture",
    "RID36042": "malignancy",
}
# The other ratings' meanings begin with their number.
_CODED_RATINGS = {
    "RID50153": 1,
    "RID50152": 3,
    "RID50151": 5,
    "RID35453": 1,
    "302": 2,
    "RID5741": 3,
    "304": 4,
    "RID5827": 5,
    "RID28473": 6,
}


def annotation_of(header: "Dataset") -> tuple[str, str] | None:
    """What a segmentation has in common with its report: the study, and their name. None for any other object."""
    named = _DESCRIPTION.fullmatch(text_of(header, "SeriesDescription"))
    return (text_of(header, "StudyInstanceUID"), named[1]) if named else None


def _ratings(item: "Dataset") -> Iterator[tuple[str, float]]:
    for child in item.get("ContentSequence", ()):
        yield from _ratings(child)
    for concept, code in zip(item.get("ConceptNameCodeSequence", ()), item.get("ConceptCodeSequence", ())):
        numbered = re.match(r"(\d) out of", text_of(code, "CodeMeaning"))
        rating = int(numbered[1]) if numbered else _CODED_RATINGS.get(text_of(code, "CodeValue"))
        if rating and (name := _CONCEPTS.get(text_of(concept, "CodeValue"))):
            yield name, float(rating)


@dataclass(frozen=True)
class ReadersSegmentations:
    """Those of one series."""

    labels: DicomLabels  # with one segment in each file
    reports: tuple[Location | None, ...]  # for each file
    min_readers: int

    def read(self, grid: Grid) -> Consensus:
        """On the scan's grid."""
        outlines = []
        for reader, ((_, mask), location) in enumerate(zip(self.labels.masks(grid), self.reports)):
            report = parse(location, with_pixels=True) if location else None
            if mask.any():  # An outline of a few pixels may enclose none.
                outlines.append(Outline(reader, np.flatnonzero(mask), dict(_ratings(report)) if report else {}))
        return consensus_of(outlines, [], grid, self.min_readers)
