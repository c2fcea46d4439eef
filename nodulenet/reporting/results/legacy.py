"""Taking over what releases before 0.3 stored, and what a program has saved. Nothing of it is lost."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nodulenet.core.errors import NoduleNetError
from nodulenet.core.findings import Findings, findings_in
from nodulenet.core.nodule import Nodule
from nodulenet.core.output_kinds import FOLLOWUP_JSON, KINDS, PREDICTIONS, STATUS
from nodulenet.core.output_manifests import case_manifest, tables_manifest
from nodulenet.core.records import digest_of
from nodulenet.core.stored_findings import document_in_old_record, naming_damage
from nodulenet.followup.alignment import Alignment
from nodulenet.followup.growth import Change
from nodulenet.followup.probes import Place, Probe, Visibility
from nodulenet.io.tables import read_table
from nodulenet.reporting.outcome import Status
from nodulenet.reporting.result import MADE_FROM
from nodulenet.reporting.results.records import Attempt, CaseRecord, Detection, Input, ReportOptions

OldRecord = dict[str, Any]
_NODE_STATE = ".service"


def old_record(content: bytes | None) -> OldRecord | None:
    """The content of a case's record, if that is of version 1."""
    with suppress(ValueError, LookupError, TypeError):
        record = json.loads(content or b"")
        path, patient, study = record["input"]
        if record["version"] == 1 and all(isinstance(part, str) for part in (path, patient, study)):
            return record
    return None


def _input_of(old: OldRecord | None, given: str) -> Input:
    if old is None:
        return Input(given=given)
    path, patient, study = old["input"]
    parts = Path(path).parts
    # A node's images lie in its own folder, which may have moved.
    relative = str(Path(*parts[parts.index(_NODE_STATE) :])) if _NODE_STATE in parts else None
    return Input(given=given or path, path=path, relative=relative, patient=patient, study=study)


def unfinished(old: OldRecord) -> tuple[CaseRecord, None]:
    """A version 1 record with no result still says whose folder it is."""
    return CaseRecord(input=_input_of(old, "")), None


def adopted(
    folder: Path, key: str, findings: Findings, record: CaseRecord | None, old: OldRecord | None
) -> tuple[CaseRecord, Detection]:
    """The case's record with `findings` as its current detection. Whatever files it has are kept up."""
    if record is None:
        written = set(case_manifest(folder).names())
        present = [name for name, kind in KINDS.items() if name != "csv" and written.intersection(kind.files)]
        report_options = ReportOptions(write=tuple(sorted(present)), has_own_followup=FOLLOWUP_JSON in written)
        if PREDICTIONS in tables_manifest(folder.parent).names():
            report_options = report_options.updated(ReportOptions(write=("csv",)))
        record = CaseRecord(input=_input_of(old, findings.source.get("path", "")), report_options=report_options)
    stated = ReportOptions(guideline=(findings.assessment or {}).get("guideline"))
    record = record.but(
        detections=(*record.detections, key), current=key, report_options=record.report_options.updated(stated)
    )
    return record, Detection(settings=None, findings=findings.document())


def adopted_from_old_record(folder: Path, old: OldRecord) -> tuple[CaseRecord, Detection | None]:
    """For a case that was written without `nodules.json`."""
    with naming_damage(folder):
        document = document_in_old_record(old, folder.name)
    if document is None:
        return unfinished(old)
    return adopted(folder, digest_of(document), findings_in(document, folder), None, old)


def old_failures(root: Path) -> dict[str, Attempt]:
    """By name. A scan that failed had no folder, so only the last `status.csv` knew of it."""
    if STATUS not in tables_manifest(root).names():
        return {}
    with suppress(NoduleNetError):
        return {
            row.text("seriesuid"): Attempt(
                status=Status(row.text("status")),
                message=row.cells.get("messages", ""),
                input=Input(given=row.cells.get("input", "")),
            )
            for row in read_table(root / STATUS, ("seriesuid", "status"))
            if row.text("status") in (Status.FAILED, Status.NO_POINTS)
        }
    return {}


class OldComparison(NamedTuple):
    """What a `followup.json` knew of a patient, so that it holds also if the scans are gone."""

    days: dict[str, date]  # by name, oldest first
    alignments: list[Alignment]  # from each to the next
    probes: dict[str, list[tuple[Place, Probe]]]


def _old_probes(patient: dict[str, Any], names: list[str]) -> Iterator[tuple[str, Place, Probe]]:
    for number, track in enumerate(patient["tracks"]):
        entries = {entry["seriesuid"]: entry for entry in track["entries"]}
        # A track's landmarks come first, in the tracks' order, and give its place also where it has no entry.
        places = [pairs[number][0] for pairs in patient["landmarks"]] + [patient["landmarks"][-1][number][1]]
        shown = [index for index, name in enumerate(names) if entries.get(name, {}).get("label")]
        for index, name in enumerate(names):
            if index in shown:
                continue
            known = entries[names[max((seen for seen in shown if seen < index), default=shown[0])]]["nodule"]
            entry = entries.get(name, {})
            visibility = Visibility.UNSEEN if entry.get("change") == Change.NOT_COVERED else Visibility.CLEAR
            faint = Nodule.from_record(entry["nodule"]).as_measured() if entry.get("nodule") else None
            yield name, Place(tuple(places[index]), known["diameter_mm"]), Probe(visibility, faint, faint is not None)


def old_comparisons(folder: Path) -> list[OldComparison]:
    """Those of a folder's `followup.json`, if an earlier release wrote it."""
    comparisons = []
    with suppress(OSError, ValueError, LookupError, TypeError):
        document = json.loads((folder / FOLLOWUP_JSON).read_bytes())
        for patient in () if MADE_FROM in document else document["patients"]:
            days = {scan["seriesuid"]: date.fromisoformat(scan["date"]) for scan in patient["scans"]}
            pairs = zip(patient["landmarks"], patient["agreements"])
            alignments = [Alignment.of_landmarks(np.array(landmarks), agreement) for landmarks, agreement in pairs]
            probes: dict[str, list[tuple[Place, Probe]]] = {name: [] for name in days}
            for name, place, probe in _old_probes(patient, list(days)):
                probes[name].append((place, probe))
            comparisons.append(OldComparison(days, alignments, probes))
    return comparisons
