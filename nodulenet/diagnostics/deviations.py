"""The consistency report: tensors compared by name."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

SCHEMA_VERSION = 1
Results = dict[str, Tensor | None]
GRADIENT = "grad "


@dataclass(frozen=True)
class Deviation:
    name: str
    absolute: float | None  # the largest difference
    relative: float | None  # the same, over the reference's largest magnitude
    ok: bool
    problem: str | None = None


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
        return [row.name for row in self.rows if not row.ok]

    def verdict(self) -> str:
        if self.not_run:
            return f"{'FAILED' if self.failed else 'not run'}: {self.not_run}"
        worst = max((row.relative or 0 for row in self.rows), default=0)
        if self.mismatches:
            return f"MISMATCH in {len(self.mismatches)} of {len(self.rows)} rows"
        return f"{'shown, not judged' if self.tolerance is None else 'OK'} (largest relative difference {worst:.1e})"

    def lines(self) -> list[str]:
        width = max((len(row.name) for row in self.rows), default=0)
        tolerance = "not judged" if self.tolerance is None else f"tolerance {self.tolerance:g}"
        lines = [f"== {self.title} ({tolerance})", f"{'':{width}}  absolute  relative"]
        for row in self.rows:
            numbers = "  ".join(
                "       -" if value is None else f"{value:8.2e}" for value in (row.absolute, row.relative)
            )
            status = "MISMATCH" if not row.ok else "" if self.tolerance is None else "OK"
            lines.append(f"{row.name:{width}}  {numbers}  {status} {row.problem or ''}".rstrip())
        return [*lines, ""] if self.rows else []


@dataclass(frozen=True)
class Report:
    sections: list[Section]

    @property
    def ok(self) -> bool:
        has_compared = any(section.rows for section in self.sections)
        return has_compared and not any(section.mismatches or section.failed for section in self.sections)

    def __getitem__(self, name: str) -> Section:
        return {section.name: section for section in self.sections}[name]

    def as_dict(self) -> dict[str, Any]:
        return {"schema_version": SCHEMA_VERSION, "ok": self.ok, "sections": [asdict(part) for part in self.sections]}

    def __str__(self) -> str:
        summary = [f"{section.name:13} {section.verdict()}" for section in self.sections]
        return "\n".join([line for section in self.sections for line in section.lines()] + summary)


def _magnitude(tensor: Tensor | None) -> float:
    return float(tensor.abs().nan_to_num(0, 0, 0).max()) if tensor is not None and tensor.numel() else 0.0


def _problem(expected: Tensor | None, actual: Tensor | None) -> str | None:
    for side, tensor in (("in the reference", expected), ("here", actual)):
        if tensor is None:
            return f"missing {side}"
        if not tensor.isfinite().all():
            return f"not finite {side}"
    assert expected is not None and actual is not None
    return None if expected.shape == actual.shape else f"shape {list(actual.shape)}, not {list(expected.shape)}"


def deviations_of(expected: Results, actual: Results, tolerance: float | None, floor: float) -> list[Deviation]:
    """A gradient that should be zero is all rounding, so it may differ by `floor` times the largest gradient."""
    largest = max((_magnitude(tensor) for name, tensor in expected.items() if name.startswith(GRADIENT)), default=0)
    rows = []
    for name in {**expected, **actual}:
        ours = expected.get(name)
        theirs = actual.get(name)
        problem = _problem(ours, theirs)
        if problem or ours is None or theirs is None:
            rows.append(Deviation(name, None, None, False, problem))
            continue
        difference = _magnitude(ours - theirs)
        scale = _magnitude(ours)
        allowed = math.inf if tolerance is None else max(tolerance * scale, floor * largest * name.startswith(GRADIENT))
        is_zero = name.startswith(GRADIENT) and scale <= floor * largest
        rows.append(
            Deviation(name, difference, difference / scale if scale and not is_zero else None, difference <= allowed)
        )
    return rows
