"""What is known of a patient that bears on a nodule's risk."""

import re
from dataclasses import asdict, dataclass, replace
from typing import Literal

from nodulenet.core.scan import DicomSource

OLDEST_YEARS = 120
_YOUNGEST_YEARS = 1  # Anonymisers write 000Y, or the study's date as that of birth.
_PLACEHOLDER_BIRTHS_UP_TO = 1901
_SEXES: dict[str | None, Literal["female", "male"]] = {"F": "female", "M": "male"}


@dataclass(frozen=True)
class RiskFactors:
    """None is unknown."""

    age: float | None = None  # in years, at the scan
    sex: Literal["female", "male"] | None = None
    family_history: bool | None = None  # of lung cancer
    emphysema: bool | None = None  # a reader's yes or no

    @classmethod
    def of(cls, dicom: DicomSource | None) -> "RiskFactors":
        """The age and the sex that a series states."""
        if dicom is None:
            return cls()
        return cls(_age_of(dicom), _SEXES.get((dicom.text("PatientSex") or "").upper()))

    def overridden_by(self, given: "RiskFactors") -> "RiskFactors":
        """With whatever `given` knows in place of its own."""
        return replace(self, **{name: value for name, value in asdict(given).items() if value is not None})


def _age_of(dicom: DicomSource) -> int | None:
    stated = re.fullmatch(r"(\d{1,3}) ?Y?", (dicom.text("PatientAge") or "").upper())
    if stated and _YOUNGEST_YEARS <= int(stated[1]) <= OLDEST_YEARS:
        return int(stated[1])
    born = dicom.day("PatientBirthDate")
    scanned = dicom.day("StudyDate")
    if not born or not scanned or born.year <= _PLACEHOLDER_BIRTHS_UP_TO:
        return None
    years = scanned.year - born.year
    if (scanned.month, scanned.day) < (born.month, born.day):
        years -= 1
    return years if _YOUNGEST_YEARS <= years <= OLDEST_YEARS else None
