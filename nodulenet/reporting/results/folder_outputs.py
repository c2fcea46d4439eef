"""Deriving what a results folder holds for all its scans together: the tables, the index and the follow-up."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from nodulenet.core.about import __version__
from nodulenet.core.errors import DataError
from nodulenet.core.files import leftover_partials
from nodulenet.core.manifest import Manifest
from nodulenet.core.output_kinds import (
    DERIVED_RECORD,
    FOLLOWUP_CSV,
    FOLLOWUP_FILES,
    FOLLOWUP_JSON,
    FOLLOWUP_PAGE,
    INDEX,
    PREDICTIONS,
    REVIEWED,
    STATUS,
    TABLES,
    file_of,
)
from nodulenet.core.output_manifests import tables_manifest
from nodulenet.core.records import VersionedFile, digest_of
from nodulenet.reporting import followup_files
from nodulenet.reporting.outcome import Outcome, Status
from nodulenet.reporting.results.case import CaseFolder
from nodulenet.reporting.results.case_outputs import SHEETS, Derived, StoredOutcome, stored_pictures, stored_sheets
from nodulenet.reporting.results.freshness import OutputRecord, Outputs
from nodulenet.reporting.results.records import Attempt
from nodulenet.reporting.tables import index_row, index_text, nodules_text, status_text

_FOLDER_FILES = (*TABLES, *FOLLOWUP_FILES, *(f"{REVIEWED}/{name}" for name in TABLES))
_TRACKS_A_PATIENT = 1000  # Each patient's numbers start at a multiple, so a decision renumbers no other patient's.


class FolderManifest(VersionedFile):
    """The folder's own `derived.json`."""

    version: int = 1
    outputs: dict[str, OutputRecord] = {}  # noqa: RUF012


def manifest_file(root: Path) -> Path:
    """Where it is stored."""
    return root / DERIVED_RECORD


@dataclass(frozen=True)
class ListedScan:
    """A scan as the folder lists it: by what was derived of its case, by its last attempt, or by both."""

    name: str
    derived: Derived | None
    attempt: Attempt | None

    @property
    def has_result(self) -> bool:
        """Whether it has findings."""
        return self.derived is not None and self.derived.found.outcome.status != Status.FAILED

    @property
    def _warning(self) -> str | None:
        if self.attempt and self.attempt.status == Status.FAILED:
            return f"This is an earlier run's result. The latest run failed: {self.attempt.message}"
        return None

    @cached_property
    def found(self) -> StoredOutcome:
        """In the model's view."""
        if self.attempt and not self.has_result:
            attempt = self.attempt
            outcome = Outcome(self.name, attempt.input.given, attempt.status, [attempt.message], warnings=1)
            return StoredOutcome.of(outcome)
        assert self.derived is not None
        if self._warning is None:
            return self.derived.found
        outcome = self.derived.found.outcome
        return StoredOutcome.of(
            replace(outcome, messages=[self._warning, *outcome.messages], warnings=outcome.warnings + 1)
        )

    @cached_property
    def row(self) -> dict[str, Any]:
        """Of the index and the worklist, in the readers' view."""
        if self.derived is None or not self.has_result:
            return index_row(self.found.outcome)
        warnings = " ".join(filter(None, [self._warning, self.derived.row["warnings"]]))
        return self.derived.row | {"warnings": warnings}

    def linked_row(self, to_reviewed: str) -> dict[str, Any]:
        """With a link to its report: to the reviewed one, in the folder `to_reviewed`, if there is one."""
        link = None
        if self.derived and "html" in self.derived.own | self.derived.reviewed:
            folder = to_reviewed if "html" in self.derived.reviewed else "./"
            link = f"{folder}{quote(self.name, errors='surrogateescape')}/{file_of('html')}"
        return self.row | {"link": link}

    @cached_property
    def index_row(self) -> dict[str, Any]:
        """Of the folder's own index."""
        return self.linked_row(f"./{REVIEWED}/")

    @cached_property
    def index_digest(self) -> str:
        """Of that row."""
        return digest_of(self.index_row)


def _followup_link(listed: Sequence[ListedScan], to_root: str) -> str | None:
    return to_root + FOLLOWUP_PAGE if any(each.derived and SHEETS in each.derived.own for each in listed) else None


class _Pieces(NamedTuple):
    """What one patient adds to each of the follow-up's files."""

    json: list[str]
    csv: list[str]
    page: list[str]
    next_offset: int
    pictures: int


class FolderWriter:
    """It remembers each patient's pieces, so that a decision renders no other patient again."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._pieces: dict[tuple[str, int, bool], _Pieces] = {}

    def _pieces_of(self, name: str, offset: int, has_room: bool) -> _Pieces:
        case = CaseFolder(self.root, name)
        pictures = stored_pictures(case) if has_room else {}
        sheets = stored_sheets(case)
        pieces = _Pieces([], [], [], offset, sum(sheet.picture_count for sheet in sheets))
        for sheet in sheets:
            pieces.json.append(followup_files.json_piece(sheet, offset))
            pieces.csv.append(followup_files.csv_piece(sheet, offset))
            pieces.page.append(followup_files.page_piece(sheet, offset, pictures))
            offset += (len(sheet.cards) // _TRACKS_A_PATIENT + 1) * _TRACKS_A_PATIENT
        return pieces._replace(next_offset=offset)

    def _all_pieces(self, holders: Mapping[str, str]) -> list[_Pieces]:
        """`holders` gives, for each case that holds a patient's sheets, their digest."""
        known = {}
        offset = 0
        pictures = 0
        for name, digest in holders.items():
            key = digest, offset, pictures < followup_files.MOST_PICTURED
            known[key] = self._pieces.get(key) or self._pieces_of(name, *key[1:])
            offset = known[key].next_offset
            pictures += known[key].pictures
        self._pieces = known
        return list(known.values())

    def _write_followup(self, outputs: Outputs, listed: Sequence[ListedScan]) -> None:
        cases = [(each.name, each.derived) for each in listed if each.derived]
        holders = {name: derived.own[SHEETS].made_from for name, derived in cases if SHEETS in derived.own}
        if not holders:
            return
        failures = [text for _, derived in cases for text in derived.followup_failures]
        made_from = digest_of(__version__, list(holders.values()), failures)
        pieces = cache(lambda: self._all_pieces(holders))

        def every(kind: str) -> list[str]:
            return [text for each in pieces() for text in getattr(each, kind)]

        outputs.text(FOLLOWUP_CSV, made_from, lambda: followup_files.csv_text(every("csv")))
        outputs.text(FOLLOWUP_JSON, made_from, lambda: followup_files.json_text(every("json"), failures, made_from))
        outputs.text(FOLLOWUP_PAGE, made_from, lambda: followup_files.page_text(every("page"), failures))

    def _write_tables(self, outputs: Outputs, prefix: str, stored: Sequence[StoredOutcome], with_nodules: bool) -> None:
        made_from = digest_of(__version__, [each.digest for each in stored])
        outcomes = cache(lambda: [each.outcome for each in stored])
        outputs.text(prefix + STATUS, made_from, lambda: status_text(outcomes()))
        # With every scan failed, a table of no rows would read as "no nodule".
        if with_nodules and any(each.values["status"] != Status.FAILED for each in stored):
            outputs.text(prefix + PREDICTIONS, made_from, lambda: nodules_text(outcomes()))

    def write(self, listed: Sequence[ListedScan], with_predictions: bool) -> list[str]:
        """Writes what is stale, and returns what went wrong. The caller holds the lock."""
        before = None
        with suppress(DataError):
            before = FolderManifest.read(manifest_file(self.root))
        for path in (*leftover_partials(self.root), *leftover_partials(self.root / REVIEWED)):
            path.unlink(missing_ok=True)
        outputs = Outputs(tables_manifest(self.root), before.outputs if before else {})
        records = (each.derived.record for each in listed if each.derived and each.derived.record)
        is_requested = any("csv" in record.report_options.write for record in records)
        self._write_tables(
            outputs,
            "",
            [each.found for each in listed],
            with_predictions or is_requested or PREDICTIONS in outputs.manifest.names(),
        )
        followup = _followup_link(listed, "./")
        index_digest = digest_of(__version__, followup, [each.index_digest for each in listed])
        outputs.text(INDEX, index_digest, lambda: index_text([each.index_row for each in listed], followup))
        self._write_followup(outputs, listed)
        self._write_reviewed(outputs, listed)
        manifest = FolderManifest(outputs=outputs.finish(_FOLDER_FILES))
        if manifest != before:
            try:
                manifest.write(manifest_file(self.root))
            except OSError as error:
                outputs.problems.append(f"{manifest_file(self.root)} could not be written ({error.strerror}).")
        return outputs.problems

    def _write_reviewed(self, outputs: Outputs, listed: Sequence[ListedScan]) -> None:
        read = {each.name: (each, each.derived.decided) for each in listed if each.derived and each.derived.decided}
        if read:
            self._write_tables(outputs, f"{REVIEWED}/", [outcome for _, outcome in read.values()], True)
            followup = _followup_link(listed, "../")
            made_from = digest_of(__version__, followup, [each.index_digest for each, _ in read.values()])
            outputs.text(
                f"{REVIEWED}/{INDEX}",
                made_from,
                lambda: index_text([each.linked_row("./") for each, _ in read.values()], followup),
            )
        names = {each.name for each in listed}
        for path in (self.root / REVIEWED).glob("[!.]*/"):
            if path.is_dir() and path.name not in names and not (self.root / path.name).exists():
                with suppress(OSError):  # Its case was renamed or deleted. A user's copy has no manifest.
                    Manifest(path).remove_folder()
