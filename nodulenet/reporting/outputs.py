"""Writing one scan's result files."""

from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from nodulenet.core.errors import NoduleNetError, UsageError, quoted
from nodulenet.core.files import StrPath
from nodulenet.core.findings import Findings
from nodulenet.core.manifest import Manifest
from nodulenet.core.output_kinds import DEFAULT_OUTPUTS, KINDS, checked_outputs
from nodulenet.core.output_manifests import case_manifest
from nodulenet.core.scan import Scan
from nodulenet.reporting.result import NotWritten, Result

if TYPE_CHECKING:
    from nodulenet.inference.detector import Detector


class OutputError(NoduleNetError):
    """Some outputs could not be written. The others were, from `findings`, whose warnings say so."""

    def __init__(self, message: str, findings: Findings, kinds: list[str]) -> None:
        super().__init__(message)
        self.findings = findings
        self.kinds = kinds


@dataclass(frozen=True)
class WriteResult:
    """What came of writing one kind of output."""

    note: str | None = None
    problem: str | None = None

    def added_to(self, findings: Findings) -> Findings:
        """So that the outputs that are written later say it."""
        notes = tuple(dict.fromkeys([*findings.notes, *filter(None, [self.note])]))
        return replace(findings, notes=notes, warnings=(*findings.warnings, *filter(None, [self.problem])))


def write_kind(name: str, result: Result, manifest: Manifest) -> WriteResult:
    """What cannot be written anew is removed, and never left stale."""
    files = KINDS[name].files
    try:
        with ExitStack() as stack:
            paths = [stack.enter_context(manifest.writing(file)) for file in files]
            return WriteResult(note=resolve_name(f"nodulenet.reporting.{KINDS[name].writer}")(result, *paths))
    except NotWritten as reason:
        writing = WriteResult(note=str(reason))
    except Exception as error:  # Whatever is wrong with one output must not cost the others.
        cause = quoted(f"{type(error).__name__}: {error}")
        writing = WriteResult(problem=f"{' and '.join(files)} could not be written: {cause}.")
    for file in files:
        with suppress(OSError):
            manifest.remove(file)
    return writing


def write_results(
    folder: StrPath,
    scan: Scan,
    findings: Findings,
    write: Collection[str] = DEFAULT_OUTPUTS,
    identify: bool = False,
    detector: "Detector | None" = None,
) -> Findings:
    """Writes one scan's result files. A file of yours that has one of their names is kept beside the new one.

    Args:
        folder: Where they go.
        scan: The scan that the findings are of.
        findings: What to write.
        write: The kinds of file, such as `("json", "mask")`. docs/results.md lists them.
        identify: Name the patient in the files.
        detector: Needed only for `embeddings`.

    Returns:
        The findings, with a note of any kind that does not exist for this scan.
    """
    write = checked_outputs(write)
    if not findings.grid.matches(scan.grid):
        raise UsageError(f"The findings of {findings.scan_id} lie on another grid than {scan.id}. Give their own scan.")
    findings = replace(findings, scan_id=scan.id, source=scan.describe(identify))
    manifest = case_manifest(Path(folder))
    problems = {}
    for name in (name for name in KINDS if name in write):
        writing = write_kind(
            name, Result(scan, findings, identify, detector=(lambda: detector) if detector else None), manifest
        )
        findings = writing.added_to(findings)
        if writing.problem:
            problems[name] = writing.problem
    if problems:
        raise OutputError(f"{folder}: {' '.join(problems.values())}", findings, list(problems))
    return findings
