"""Writing one scan's result files."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name

from nodulenet.base.errors import NoduleNetError, UsageError, quoted
from nodulenet.base.files import StrPath
from nodulenet.core.findings import Findings
from nodulenet.core.output_kinds import DEFAULT_OUTPUTS, KINDS, checked_outputs
from nodulenet.core.scan import Scan
from nodulenet.reporting.result import NotWritten, Result


class OutputError(NoduleNetError):
    """Some outputs could not be written. The others were, from `findings`, whose warnings say so."""

    def __init__(self, message: str, findings: Findings, kinds: list[str]) -> None:
        super().__init__(message)
        self.findings = findings
        self.kinds = kinds


@dataclass(frozen=True)
class Writing:
    """What came of writing one kind of output."""

    note: str | None = None
    problem: str | None = None

    def added_to(self, findings: Findings) -> Findings:
        """So that the outputs that are written later say it."""
        notes = tuple(dict.fromkeys([*findings.notes, *filter(None, [self.note])]))
        return replace(findings, notes=notes, warnings=(*findings.warnings, *filter(None, [self.problem])))


def write_kind(name: str, result: Result, folder: Path) -> Writing:
    """What cannot be written anew is removed, and never left stale."""
    paths = [folder / file for file in KINDS[name].files]
    try:
        return Writing(note=resolve_name(f"nodulenet.reporting.{KINDS[name].writer}")(result, *paths))
    except NotWritten as reason:
        writing = Writing(note=str(reason))
    except Exception as error:  # Whatever is wrong with one output must not cost the others.
        cause = quoted(f"{type(error).__name__}: {error}")
        writing = Writing(problem=f"{' and '.join(KINDS[name].files)} could not be written: {cause}.")
    for path in filter(Path.is_file, paths):
        path.unlink()
    return writing


def write_results(
    folder: StrPath, scan: Scan, findings: Findings, write: Collection[str] = DEFAULT_OUTPUTS, identify: bool = False
) -> Findings:
    """Returns the findings, with a note of anything that does not exist for this kind of scan."""
    write = checked_outputs(write)
    if not findings.grid.matches(scan.grid):
        raise UsageError(f"The findings of {findings.scan_id} lie on another grid than {scan.id}. Give their own scan.")
    findings = replace(findings, scan_id=scan.id, source=scan.describe(identify))
    problems = {}
    for name in (name for name in KINDS if name in write):
        writing = write_kind(name, Result(scan, findings, identify), Path(folder))
        findings = writing.added_to(findings)
        if writing.problem:
            problems[name] = writing.problem
    if problems:
        raise OutputError(f"{folder}: {' '.join(problems.values())}", findings, list(problems))
    return findings
