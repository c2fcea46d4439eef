"""Deriving one patient's files: each case's own, its reviewed ones, and what the folder's tables need of them."""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from functools import cache, cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote

from nodulenet.core.errors import DataError
from nodulenet.core.files import json_text, leftover_partials
from nodulenet.core.findings import Findings, findings_in
from nodulenet.core.output_kinds import (
    DEFAULT_OUTPUTS,
    DERIVED_RECORD,
    FOLLOWUP_CSV,
    FOLLOWUP_FILES,
    FOLLOWUP_JSON,
    FOLLOWUP_PAGE,
    HIDDEN_FINDINGS,
    KINDS,
    RESULT_FILES,
    REVIEWED,
    STATE,
    file_of,
)
from nodulenet.core.records import StoredFields, VersionedFile, digest_of
from nodulenet.core.scan import Scan
from nodulenet.followup.tracks import FollowUp
from nodulenet.reporting import followup_files
from nodulenet.reporting.followup_files import Pictures, Sheet, sheet_of
from nodulenet.reporting.outcome import Outcome, Status
from nodulenet.reporting.outputs import WriteResult, write_kind
from nodulenet.reporting.result import MADE_FROM, Links, Result
from nodulenet.reporting.results.case import DECISIONS, CaseFolder, Facts
from nodulenet.reporting.results.conclusions import Conclusion, Conclusions
from nodulenet.reporting.results.freshness import OutputRecord, Outputs
from nodulenet.reporting.results.records import CaseRecord
from nodulenet.reporting.results.resources import CaseResources
from nodulenet.reporting.tables import index_row

SHEETS = f"{STATE}/sheets.json"
PICTURES = f"{STATE}/pictures.json"
OUTDATED = "changed since it was read"
_CASE_FILES = (*RESULT_FILES, *FOLLOWUP_FILES, SHEETS, PICTURES, HIDDEN_FINDINGS)
_RENAMED = "Another input has the same name, so this id got a number. Ids with the same number may be other patients'."
_REPORTS = ("html", "text")  # They say if they are superseded.
_WITHOUT_SCAN = "without the scan"


class StoredOutcome(StoredFields):
    """The lasting fields of an `Outcome`, and their digest."""

    digest: str
    values: dict[str, Any]

    @classmethod
    def of(cls, outcome: Outcome) -> "StoredOutcome":
        """That outcome's."""
        values = {each.name: getattr(outcome, each.name) for each in fields(outcome) if each.name != "error"}
        return cls(digest=digest_of(values), values=values)

    @cached_property
    def outcome(self) -> Outcome:
        """The outcome itself."""
        return replace(Outcome(**self.values), status=Status(self.values["status"]))


class SheetFile(VersionedFile):
    """A patient's follow-ups, which the first of the patient's cases holds."""

    version: int = 1
    sheets: list[Sheet]


class PictureFile(VersionedFile):
    """Their pictures."""

    version: int = 1
    pictures: dict[str, list[dict[str, Any]]]


class Derived(VersionedFile):
    """`derived.json`: what a case's outputs were made from, and what the folder's tables say of it."""

    version: int = 1
    made_from: str  # the digest of all its patient's facts
    record: CaseRecord | None  # as it was then: it says whose folder this is, should the record itself be damaged
    own: dict[str, OutputRecord] = {}  # noqa: RUF012
    reviewed: dict[str, OutputRecord] = {}  # noqa: RUF012
    found: StoredOutcome
    decided: StoredOutcome | None = None  # if decisions stand
    row: dict[str, Any]  # of the index and the worklist, in the readers' view
    followup_failures: list[str] = []  # noqa: RUF012
    problems: list[str] = []  # noqa: RUF012
    lacks_scan: bool = False

    @property
    def needs_retry(self) -> bool:
        """Whether deriving it again might do better, though the facts are the same."""
        return bool(self.problems) or self.lacks_scan

    def is_intact(self, case: CaseFolder) -> bool:
        """Whether all that it lists is as it was written."""
        are_own_intact = all(output.is_intact(case.path) for output in self.own.values())
        return are_own_intact and all(output.is_intact(case.reviewed) for output in self.reviewed.values())


def derived_file(case: CaseFolder) -> Path:
    """Where a case's `Derived` is stored."""
    return case.path / DERIVED_RECORD


def _key_values(findings: Findings) -> object:
    """What an earlier release's files must say, to be still true."""
    said = [(n.id, n.volume_mm3, n.type, n.category, (n.change or "").split(",")[0]) for n in findings]
    return said, (findings.assessment or {}).get("category"), bool(findings.review)


def _is_as_saved(folder: Path, findings: Findings) -> bool:
    """Whether the files in a folder were saved by an earlier release or by a program, and say what is true now."""
    with suppress(OSError, ValueError, TypeError, DataError):
        document = json.loads((folder / file_of("json")).read_bytes())
        return MADE_FROM not in document and _key_values(findings_in(document, folder)) == _key_values(findings)
    return False


def _made_from(name: str, facts: Facts, findings: Findings, links: Links) -> str:
    """A kind of output is made from no more than it shows, so that it is written again for no less."""
    shows = KINDS[name].shows
    if shows == "anatomy":
        return digest_of(name, facts.key)
    if shows == "outlines":
        outlines = [(nodule.label, nodule.record()["mask"]) for nodule in findings]
        return digest_of(name, findings.grid.as_lists(), outlines, bool(findings.review))
    document = findings.document()
    if name != "json":
        is_named = "patient_id" in findings.source
        document["input"] |= {"path": None, "id": findings.scan_id if is_named else None}
    return digest_of(name, document, links) if name in _REPORTS and any(links) else digest_of(name, document)


class _CaseWriter:
    """Writes the files of one case."""

    def __init__(self, conclusion: Conclusion, resources: CaseResources) -> None:
        self.facts = conclusion.facts
        self.resources = resources
        self.lacks_scan = False

    @cached_property
    def scan(self) -> Scan | None:
        return self.resources.scan_if_there(self.facts)

    def _result(self, name: str, findings: Findings, made_from: str, links: Links) -> Result:
        if KINDS[name].shows == "anatomy" and (anatomy := self.resources.anatomy(self.facts)):
            findings = replace(findings, anatomy=anatomy, lung_mask=anatomy.lung_labels)
        scan = self.scan if KINDS[name].uses_scan else None
        detector = partial(self.resources.detector, self.facts)
        return Result(
            scan, findings, "patient_id" in findings.source, made_from, self.resources.pictures, detector, links
        )

    def _set_aside(self, paths: list[Path]) -> None:
        """What is no longer true, and cannot be made again without the scan, is kept out of sight."""
        case = self.facts.case
        for path in filter(Path.is_file, paths):
            kept = case.state / "outdated" / (REVIEWED if path.parent == case.reviewed else "") / path.name
            with suppress(OSError):
                if not kept.exists():
                    kept.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, kept)

    def _write(self, name: str, findings: Findings, outputs: Outputs, is_saved: bool, links: Links) -> WriteResult:
        made_from = _made_from(name, self.facts, findings, links)
        if writing := outputs.keep(name, made_from):
            return writing
        files = KINDS[name].files
        is_saved = is_saved and not (links.current and name in _REPORTS)
        if is_saved and name not in outputs.before and not set(files).isdisjoint(outputs.manifest.names()):
            outputs.manifest.save()
            outputs.note_written(name, made_from, files, WriteResult())
            return WriteResult()
        if KINDS[name].uses_scan and self.scan is None:
            self.lacks_scan = True
            made_from = digest_of(made_from, _WITHOUT_SCAN)
            if writing := outputs.keep(name, made_from):
                return writing
            self._set_aside([outputs.folder / file for file in outputs.manifest.names() if file in files])
        writing = write_kind(name, self._result(name, findings, made_from, links), outputs.manifest)
        outputs.note_written(name, made_from, files, writing)
        return writing

    def write(self, outputs: Outputs, findings: Findings, kinds: set[str], links: Links) -> Findings:
        """Returns the findings with what came of writing them."""
        is_saved = not outputs.before and _is_as_saved(outputs.folder, findings)
        for name in (name for name in KINDS if name in kinds - {"csv"}):  # A results folder has one table for all.
            findings = self._write(name, findings, outputs, is_saved, links).added_to(findings)
        return findings

    def reviewed_kinds(self) -> set[str]:
        kinds = {*DEFAULT_OUTPUTS, *self.facts.record.report_options.write}
        if self.facts.findings.source.get("series_uid") is not None and find_spec("highdicom"):
            kinds.add("dicom")
        return {name for name in kinds if KINDS[name].shows != "anatomy"}


def _outcome(findings: Findings, record: CaseRecord, problems: list[str]) -> Outcome:
    if record.input.is_numbered:
        findings = replace(findings, notes=(*findings.notes, _RENAMED))
    outcome = replace(Outcome.of(findings), is_renamed=record.input.is_numbered, is_incomplete=bool(problems))
    if not record.report_options.point_columns:
        return outcome
    given = dict(enumerate(record.report_options.point_columns, 1))
    nodules = [each | {"given": given.get(each["label"], {})} for each in outcome.nodules]
    return replace(
        outcome, nodules=nodules, unmeasured=[each | {"given": given[each["label"]]} for each in outcome.unmeasured]
    )


def _row(conclusion: Conclusion, outcome: Outcome, patient: str | None) -> dict[str, Any]:
    if isinstance(conclusion.reading, DataError):
        return index_row(Outcome(outcome.id, outcome.source, Status.FAILED, [str(conclusion.reading)]))
    row = index_row(outcome)
    return row | {
        "patient": row["patient"] or patient,
        "date": conclusion.day.isoformat() if conclusion.day else row["date"],
        "change": ", ".join(f"{count} {change}" for change, count in conclusion.changes.items()),
        "review": OUTDATED if conclusion.is_outdated else str(conclusion.reading.progress),
        "warnings": " ".join([*conclusion.read.since_review, row["warnings"]]).strip(),
    }


def _patient_name(conclusions: Conclusions) -> str:
    """The patient's id if the results may name it; or a digest of it; or else the name of the first scan."""
    cases = [each.facts for each in conclusions.cases.values()]
    ids = [facts.findings.source.get("patient_id") for facts in cases]
    digests = ["p" + facts.record.input.patient for facts in cases if facts.record.input.has_patient]
    return next(filter(None, [*ids, *digests]), cases[0].case.name)


def _remove_leftovers(case: CaseFolder) -> None:
    """Of writes that a kill cut short. The decisions are written under another lock."""
    for folder in (case.path, case.state, case.reviewed):
        for path in leftover_partials(folder):
            if not path.name.endswith(DECISIONS):
                with suppress(OSError):
                    path.unlink()


class PatientWriter:
    """Writes the files of one patient's cases. The caller holds their locks."""

    def __init__(self, conclusions: Conclusions, made_from: str, resources: CaseResources) -> None:
        self.conclusions = conclusions
        self.made_from = made_from
        self.resources = resources
        self.first = next(iter(conclusions.cases), None)
        self.identify = all("patient_id" in each.found.source for each in conclusions.cases.values())
        self._has_scan = cache(lambda name: resources.scan_if_there(conclusions.cases[name].facts) is not None)

    def _scan_named(self, name: str) -> Scan | None:
        return self.resources.scan(self.conclusions.cases[name].facts) if self._has_scan(name) else None

    @cached_property
    def _sheets(self) -> tuple[list[Sheet], Pictures]:
        drawn: dict[str, Any] = {}
        for conclusion in self.conclusions.cases.values():
            with suppress(DataError):
                drawn |= stored_pictures(conclusion.facts.case)
        made = [self._sheet_of(followup, drawn) for followup in self.conclusions.followups]
        return [sheet for sheet, _ in made], {key: views for _, pictures in made for key, views in pictures.items()}

    def _sheet_of(self, followup: FollowUp, drawn: Pictures) -> tuple[Sheet, Pictures]:
        return sheet_of(followup, _patient_name(self.conclusions), self.identify, self._scan_named, drawn)

    def _write_sheets(self, outputs: Outputs) -> None:
        sheets, pictures = self._sheets
        text = SheetFile(sheets=sheets).text()
        outputs.text(SHEETS, digest_of(text), lambda: text)
        outputs.text(PICTURES, digest_of(list(pictures)), lambda: PictureFile(pictures=dict(pictures)).text())

    def _write_own_followup(self, name: str, outputs: Outputs) -> None:
        if (followup := self.conclusions.followup_until(name)) is None:
            return
        sheet, pictures = self._sheet_of(followup, self._sheets[1])
        made_from = digest_of(sheet.model_dump())
        pieces = {
            FOLLOWUP_JSON: lambda: followup_files.json_text([followup_files.json_piece(sheet, 0)], [], made_from),
            FOLLOWUP_CSV: lambda: followup_files.csv_text([followup_files.csv_piece(sheet, 0)]),
            FOLLOWUP_PAGE: lambda: followup_files.page_text([followup_files.page_piece(sheet, 0, pictures)], []),
        }
        for file, make in pieces.items():
            outputs.text(file, made_from, make)

    def _followup_link(self, conclusion: Conclusion, to_root: str) -> str | None:
        scans = (findings.scan_id for followup in self.conclusions.followups for findings in followup.findings)
        if conclusion.facts.case.name not in scans:
            return None
        return f"{to_root}{FOLLOWUP_PAGE}#scan-{conclusion.found.source.get('reference', '')}"

    def unwritten(self, name: str) -> Derived:
        """What the tables say of a case whose folder cannot be written to."""
        conclusion = self.conclusions.cases[name]
        record = conclusion.facts.record
        return Derived(
            made_from=self.made_from,
            record=record,
            found=StoredOutcome.of(_outcome(conclusion.found, record, [])),
            row=_row(conclusion, _outcome(conclusion.read, record, []), None),
            problems=[f"{conclusion.facts.case.path} cannot be written to, so its files are not kept up to date."],
        )

    def derived(self, name: str, before: Derived | None) -> Derived:
        """Writes what is stale of a case that has a result."""
        conclusion = self.conclusions.cases[name]
        case = conclusion.facts.case
        record = conclusion.facts.record
        writer = _CaseWriter(conclusion, self.resources)
        _remove_leftovers(case)

        own = Outputs(case.manifest, before.own if before else {})
        is_superseded = conclusion.is_superseded
        current = f"../{REVIEWED}/{quote(name, errors='surrogateescape')}/{file_of('html')}" if is_superseded else None
        links = Links(current, self._followup_link(conclusion, "../"))
        found = writer.write(own, conclusion.found, set(record.report_options.write), links)
        if "json" not in record.report_options.write:
            document = found.document()
            own.text(HIDDEN_FINDINGS, digest_of(document), lambda: json_text(document))
        if name == self.first and self.conclusions.followups:
            self._write_sheets(own)
        if record.report_options.has_own_followup:
            self._write_own_followup(name, own)

        reviewed = Outputs(case.reviewed_manifest, before.reviewed if before else {})
        read = found if conclusion.read is conclusion.found else conclusion.read
        if is_superseded:  # Decisions on an earlier scan change this one's comparison too.
            links = Links(followup=self._followup_link(conclusion, "../../"))
            read = writer.write(reviewed, read, writer.reviewed_kinds(), links)
        else:
            with suppress(OSError):
                case.reviewed_manifest.remove_folder()
        if isinstance(conclusion.reading, DataError):
            found = replace(found, warnings=(*found.warnings, str(conclusion.reading)))

        own_outputs = own.finish(_CASE_FILES)
        reviewed_outputs = reviewed.finish(RESULT_FILES)
        found_outcome = _outcome(found, record, own.problems)
        read_outcome = _outcome(read, record, reviewed.problems)
        problems = [f"{case.path}: {problem}" for problem in (*own.problems, *reviewed.problems)]
        is_the_patients = len(self.conclusions.cases) > 1
        return Derived(
            made_from=self.made_from,
            record=record,
            own=own_outputs,
            reviewed=reviewed_outputs,
            found=StoredOutcome.of(found_outcome),
            decided=StoredOutcome.of(read_outcome) if conclusion.has_decisions else None,
            row=_row(conclusion, read_outcome, _patient_name(self.conclusions) if is_the_patients else None),
            followup_failures=list(self.conclusions.failures) if name == self.first else [],
            problems=problems + ([str(conclusion.reading)] if isinstance(conclusion.reading, DataError) else []),
            lacks_scan=writer.lacks_scan,
        )


def derived_of_lost(
    case: CaseFolder, record: CaseRecord | None, cause: str, made_from: str, before: Derived | None
) -> Derived:
    """For a case with no result. Its files go only if its input has changed: damage must not cost what is left."""
    is_withdrawn = record is not None and record.current is None and bool(record.detections)
    if is_withdrawn:
        Outputs(case.manifest, {}).finish(_CASE_FILES)
        with suppress(OSError):
            case.reviewed_manifest.remove_folder()
    known = record or (before.record if before else None)
    outcome = Outcome(case.name, known.input.given if known else "", Status.FAILED, [cause])
    return Derived(
        made_from=made_from,
        record=known,
        found=StoredOutcome.of(outcome),
        row=index_row(outcome),
        problems=[] if is_withdrawn else [cause],
    )


def stored_sheets(case: CaseFolder) -> list[Sheet]:
    """Those that a case holds for its patient."""
    stored = SheetFile.read(case.path / SHEETS)
    return stored.sheets if stored else []


def stored_pictures(case: CaseFolder) -> Mapping[str, Any]:
    """Their pictures."""
    stored = PictureFile.read(case.path / PICTURES)
    return stored.pictures if stored else {}
