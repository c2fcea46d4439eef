"""The consistency report: tensors compared by name."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

SCHEMA_VERSION = 1
Results = dict[str, Tensor | None]
GRADIENT = "grad "  # starts the name of every gradient
_NUMBER_COLUMNS = 8
_BACKEND_COLUMNS = 13


@dataclass(frozen=True)
class Deviation:
    """How far one output or gradient is from the reference's. With a `problem`, it could not be compared."""

    name: str
    absolute: float | None  # the largest difference
    relative: float | None  # the same, over the reference's largest magnitude
    ok: bool
    problem: str | None = None


def _number(value: float | None) -> str:
    text = "-" if value is None else f"{value:.2e}"
    return text.rjust(_NUMBER_COLUMNS)


@dataclass(frozen=True)
class Section:
    """One back end against its reference. With no tolerance it is shown but not judged."""

    name: str
    title: str
    tolerance: float | None = None
    rows: list[Deviation] = field(default_factory=list)
    not_run: str | None = None
    failed: bool = False  # It should have run, and broke.
    attempts: int = 1

    @property
    def mismatches(self) -> list[str]:
        """The names of the rows that are out of tolerance."""
        return [row.name for row in self.rows if not row.ok]

    def verdict(self) -> str:
        """The outcome, in one line."""
        if self.not_run:
            return f"{'FAILED' if self.failed else 'not run'}: {self.not_run}"
        worst = max((row.relative or 0 for row in self.rows), default=0)
        if self.mismatches:
            return f"MISMATCH in {len(self.mismatches)} of {len(self.rows)} rows"
        outcome = "shown, not judged" if self.tolerance is None else "OK"
        return f"{outcome} (largest relative difference {worst:.1e})"

    def lines(self) -> list[str]:
        """The table of rows under its heading, then a blank line; nothing if there are no rows."""
        if not self.rows:
            return []
        width = max(len(row.name) for row in self.rows)
        tolerance = "not judged" if self.tolerance is None else f"tolerance {self.tolerance:g}"
        lines = [f"== {self.title} ({tolerance})", f"{'':{width}}  absolute  relative"]
        for row in self.rows:
            numbers = f"{_number(row.absolute)}  {_number(row.relative)}"
            lines.append(f"{row.name:{width}}  {numbers}  {self._status(row)} {row.problem or ''}".rstrip())
        return [*lines, ""]

    def _status(self, row: Deviation) -> str:
        if not row.ok:
            return "MISMATCH"
        return "" if self.tolerance is None else "OK"


@dataclass(frozen=True)
class Report:
    """A section for each back end; `report[name]` gives one."""

    sections: list[Section]

    @property
    def ok(self) -> bool:
        """Whether something was compared, and nothing differed or broke."""
        has_compared = any(section.rows for section in self.sections)
        return has_compared and not any(section.mismatches or section.failed for section in self.sections)

    def __getitem__(self, name: str) -> Section:
        return {section.name: section for section in self.sections}[name]

    def as_dict(self) -> dict[str, Any]:
        """The whole report, ready for JSON."""
        return {"schema_version": SCHEMA_VERSION, "ok": self.ok, "sections": [asdict(part) for part in self.sections]}

    def __str__(self) -> str:
        summary = [f"{section.name:{_BACKEND_COLUMNS}} {section.verdict()}" for section in self.sections]
        tables = [line for section in self.sections for line in section.lines()]
        return "\n".join(tables + summary)


def _magnitude(tensor: Tensor | None) -> float:
    """The largest finite absolute value, or 0."""
    if tensor is None or tensor.numel() == 0:
        return 0.0
    return float(tensor.abs().nan_to_num(nan=0, posinf=0).max())


def _problem(expected: Tensor | None, actual: Tensor | None) -> str | None:
    for side, tensor in (("in the reference", expected), ("here", actual)):
        if tensor is None:
            return f"missing {side}"
        if not tensor.isfinite().all():
            return f"not finite {side}"
    assert expected is not None and actual is not None
    return None if expected.shape == actual.shape else f"shape {list(actual.shape)}, not {list(expected.shape)}"


def deviation(
    name: str, expected: Tensor | None, actual: Tensor | None, relative: float | None = 0.0, absolute: float = 0.0
) -> Deviation:
    """Compares two tensors. They agree if their largest difference is within either tolerance.

    Args:
        name: What they are.
        expected: The reference.
        actual: What is checked.
        relative: A share of the reference's largest magnitude. With None, any finite difference passes.
        absolute: In the tensors' own unit.

    Returns:
        The outcome. A missing tensor, another shape or a value that is not finite never agrees.
    """
    problem = _problem(expected, actual)
    if problem or expected is None or actual is None:
        return Deviation(name, absolute=None, relative=None, ok=False, problem=problem)
    difference = _magnitude(expected - actual)
    scale = _magnitude(expected)
    allowed = math.inf if relative is None else max(relative * scale, absolute)
    return Deviation(name, difference, difference / scale if scale > absolute else None, ok=difference <= allowed)


def deviations_of(expected: Results, actual: Results, tolerance: float | None, floor: float) -> list[Deviation]:
    """A row for each name on either side, within the relative `tolerance`.

    A gradient that should be zero is all rounding, so it may differ by `floor` times the largest gradient.
    """
    largest = max((_magnitude(tensor) for name, tensor in expected.items() if name.startswith(GRADIENT)), default=0)
    return [
        deviation(name, expected.get(name), actual.get(name), tolerance, floor * largest * name.startswith(GRADIENT))
        for name in {**expected, **actual}
    ]
