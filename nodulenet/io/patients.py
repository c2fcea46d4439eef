"""The table of patients: what bears on a nodule's risk, and is not in the scans."""

from pathlib import Path
from typing import Literal

from nodulenet.core.errors import DataError
from nodulenet.core.risk_factors import OLDEST_YEARS, RiskFactors
from nodulenet.io.tables import Row, plain_name, read_table

_ID_COLUMNS = ("seriesuid", "patient", "patient_id", "id")
_FACTOR_COLUMNS = ("age", "sex", "family_history", "emphysema")
_SEXES: dict[str, Literal["female", "male"]] = {"f": "female", "female": "female", "m": "male", "male": "male"}


def _age(row: Row) -> float:
    age = row.number("age")
    if not 0 < age <= OLDEST_YEARS:
        raise row.error(f"'age' is {age:g}. Write it in years, up to {OLDEST_YEARS}.")
    return age


def _sex(row: Row) -> Literal["female", "male"]:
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
    rows = read_table(path, (), one_of=_ID_COLUMNS)
    if rows and not any(plain_name(column) in row.cells for row in rows for column in _FACTOR_COLUMNS):
        raise DataError(f"{path}: it has none of the columns {', '.join(_FACTOR_COLUMNS)}. Rename its columns.")
    patients: dict[str, RiskFactors] = {}
    for row in rows:
        name = row.text(next((column for column in _ID_COLUMNS if row.has(column)), _ID_COLUMNS[0]))
        factors = _factors(row)
        if patients.setdefault(name, factors) != factors:
            raise row.error(f"'{name}' has an earlier row that says otherwise. Keep one, or give a row for each scan.")
    return patients
