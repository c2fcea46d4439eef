"""Writing one scan's result files."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

from nodulenet.base.errors import NoduleNetError, UsageError, quoted
from nodulenet.base.files import StrPath
from nodulenet.core.findings import Findings
from nodulenet.core.output_kinds import DEFAULT_OUTPUTS, KINDS, checked_outputs
from nodulenet.core.scan import Scan
from nodulenet.reporting.result import Result


class OutputError(NoduleNetError):
    """Some outputs could not be written. The others were, from `findings`, whose warnings say so."""

    def __init__(self, message: str, findings: Findings, kinds: list[str]) -> None:
        super().__init__(message)
        self.findings = findings
        self.kinds = kinds


def write_results(
    folder: StrPath, scan: Scan, findings: Findings, write: Collection[str] = DEFAULT_OUTPUTS, identify: bool = False
) -> Findings:
    """Returns the findings, with a note of anything that does not exist for this kind of scan."""
    folder = Path(folder)
    write = checked_outputs(write)
    if not findings.grid.matches(scan.grid):
        raise UsageError(f"The findings of {findings.scan_id} lie on another grid than {scan.id}. Give their own scan.")
    findings = replace(findings, scan_id=scan.id, source=scan.describe(identify))
    problems: dict[str, str] = {}
    for name, kind in ((name, kind) for name, kind in KINDS.items() if name in write):
        try:
            writer = resolve_name(f"nodulenet.reporting.{kind.writer}")
            if note := writer(Result(scan, findings, identify), *(folder / file for file in kind.files)):
                findings = replace(findings, notes=tuple(dict.fromkeys([*findings.notes, note])))
        except Exception as error:  # Whatever is wrong with one output must not cost the others.
            cause = quoted(f"{type(error).__name__}: {error}")
            problems[name] = f"{' and '.join(kind.files)} could not be written: {cause}."
            findings = replace(findings, warnings=(*findings.warnings, problems[name]))
    if problems:
        raise OutputError(f"{folder}: {' '.join(problems.values())}", findings, list(problems))
    return findings
