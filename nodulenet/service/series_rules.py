"""A site's own rules for which of a study's series is searched."""

import re
from collections.abc import Sequence

import pydantic
from pydantic import PositiveFloat, PositiveInt
from pydicom.datadict import tag_for_keyword

from nodulenet.core.config import Settings
from nodulenet.io.dicom.files import DicomFile, group_by
from nodulenet.io.dicom.series import is_ct_slice


class SeriesRule(Settings):
    """A series fits if all that is given holds. Patterns are regular expressions, found anywhere in any letter case."""

    match: dict[str, re.Pattern[str]] = {}  # noqa: RUF012
    exclude: dict[str, re.Pattern[str]] = {}  # noqa: RUF012
    max_thickness_mm: PositiveFloat | None = None
    min_slices: PositiveInt = 1

    @pydantic.field_validator("match", "exclude")
    @classmethod
    def _has_keywords(cls, patterns: dict[str, re.Pattern[str]]) -> dict[str, re.Pattern[str]]:
        for keyword in patterns:
            if not tag_for_keyword(keyword):
                raise ValueError(f"'{keyword}' is not a DICOM keyword, such as SeriesDescription")
        return patterns

    def _fits(self, file: DicomFile) -> bool:
        def is_found(keyword: str, pattern: re.Pattern[str]) -> bool:
            return re.search(pattern.pattern, file.text(keyword), re.IGNORECASE) is not None

        thickness = re.match(r"\d*\.?\d+", file.text("SliceThickness").replace(",", "."))
        is_too_thick = self.max_thickness_mm and thickness and float(thickness[0]) > self.max_thickness_mm
        is_matched = all(is_found(*pair) for pair in self.match.items())
        is_excluded = any(is_found(*pair) for pair in self.exclude.items())
        return is_matched and not is_excluded and not is_too_thick

    def chosen(self, files: list[DicomFile]) -> list[DicomFile]:
        """The files of the series that fit. A series is taken whole or not at all."""
        return [
            file
            for series in group_by(list(filter(is_ct_slice, files)), "SeriesInstanceUID").values()
            if self._fits(series[0]) and sum(each.frame_count for each in series) >= self.min_slices
            for file in series
        ]


def chosen_by(rules: Sequence[SeriesRule], files: list[DicomFile]) -> list[DicomFile]:
    """Those of the first rule that any series fits. With no rules, all."""
    if not rules:
        return files
    return next(filter(None, (rule.chosen(files) for rule in rules)), [])
