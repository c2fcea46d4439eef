"""The table of patients: what bears on a nodule's risk, and is not in the scans."""

import re
from pathlib import Path
from typing import Literal

from nodulenet.core.errors import DataError
from nodulenet.core.risk_factors import OLDEST_YEARS, RiskFactors
from nodulenet.io.columns import plain_name
from nodulenet.io.tables import Row, read_table

_ID_COLUMNS = ("seriesuid", "patient", "id")
_FACTOR_COLUMNS = ("age", "sex", "family_history", "emphysema")
_SEXES: dict[str, Literal["female", "male"] | None] = {
    **dict.fromkeys(("f", "female", "woman"), "female"),
    **dict.fromkeys(("m", "male", "man"), "male"),
    **dict.fromkeys(("o", "other", "u")),  # The risk model has no term for these.
}


def _age(row: Row) -> float:
    in_years = re.fullmatch(r"(\d+) ?(y|yo|yrs?|years?( old)?)", row.text("age").lower())  # as DICOM's 064Y
    age = float(in_years[1]) if in_years else row.number("age")
    if not 0 < age <= OLDEST_YEARS:
        raise row.error(f"'age' is {age:g}. Write it in years, up to {OLDEST_YEARS}.")
    return age


def _sex(row: Row) -> Literal["female", "male"] | None:
    if row.text("sex").lower() not in _SEXES:
        raise row.error(f"'sex' is '{row.text('sex')}'. Write female or male, F or M, or nothing.")
    return _SEXES[row.text("sex").lower()]


def _factors(row: Row) -> RiskFactors:
    return RiskFactors(
        age=_age(row) if row.has("age") else None,
        sex=_sex(row) if row.has("sex") else None,
        family_history=row.yes_or_no("family_history") if row.has("family_history") else None,
        emphysema=row.yes_or_no("emphysema") if row.has("emphysema") else None,
    )


def read_patients(path: Path) -> dict[str, RiskFactors]:
    """By the id of a scan or of a patient. An empty cell is unknown."""
    rows = read_table(path, (), optional=_ID_COLUMNS + _FACTOR_COLUMNS)
    for columns in (_ID_COLUMNS, _FACTOR_COLUMNS):
        if rows and not any(plain_name(column) in rows[0].titles for column in columns):
            raise DataError(f"{path}: it has none of the columns {', '.join(columns)}. Rename its columns.")
    patients: dict[str, RiskFactors] = {}
    for row in rows:
        present = [column for column in _ID_COLUMNS if column in row.titles]
        name = row.text(next(filter(row.has, present), present[0]))
        factors = _factors(row)
        if patients.setdefault(name, factors) != factors:
            raise row.error(f"'{name}' has an earlier row that says otherwise. Keep one, or give a row for each scan.")
    return patients
