"""Writing one scan's result files."""

from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name

from nodulenet.base.errors import NoduleNetError, UsageError, quoted
from nodulenet.base.files import StrPath
from nodulenet.base.manifest import Manifest
from nodulenet.core.findings import Findings
from nodulenet.core.output_kinds import DEFAULT_OUTPUTS, KINDS, checked_outputs
from nodulenet.core.output_manifests import case_manifest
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


def write_kind(name: str, result: Result, manifest: Manifest) -> Writing:
    """What cannot be written anew is removed, and never left stale."""
    files = KINDS[name].files
    try:
        with ExitStack() as stack:
            paths = [stack.enter_context(manifest.writing(file)) for file in files]
            return Writing(note=resolve_name(f"nodulenet.reporting.{KINDS[name].writer}")(result, *paths))
    except NotWritten as reason:
        writing = Writing(note=str(reason))
    except Exception as error:  # Whatever is wrong with one output must not cost the others.
        cause = quoted(f"{type(error).__name__}: {error}")
        writing = Writing(problem=f"{' and '.join(files)} could not be written: {cause}.")
    for file in files:
        with suppress(OSError):
            manifest.remove(file)
    return writing


def write_results(
    folder: StrPath, scan: Scan, findings: Findings, write: Collection[str] = DEFAULT_OUTPUTS, identify: bool = False
) -> Findings:
    """Returns the findings, with a note of anything that does not exist for this kind of scan."""
    write = checked_outputs(write)
    if not findings.grid.matches(scan.grid):
        raise UsageError(f"The findings of {findings.scan_id} lie on another grid than {scan.id}. Give their own scan.")
    findings = replace(findings, scan_id=scan.id, source=scan.describe(identify))
    manifest = case_manifest(Path(folder))
    problems = {}
    for name in (name for name in KINDS if name in write):
        writing = write_kind(name, Result(scan, findings, identify), manifest)
        findings = writing.added_to(findings)
        if writing.problem:
            problems[name] = writing.problem
    if problems:
        raise OutputError(f"{folder}: {' '.join(problems.values())}", findings, list(problems))
    return findings
