"""Adding facts to a case. Each is on the disk when its function returns; deriving what follows is another step."""

from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import date

from nodulenet.core.errors import DataError, NewerFormatError
from nodulenet.core.findings import Findings
from nodulenet.core.manifest import MANIFEST
from nodulenet.reporting.results.case import CaseFolder
from nodulenet.reporting.results.catalogue import read_entry
from nodulenet.reporting.results.records import CaseRecord, Detection, Input, Membership, ReportOptions


def _change_record(case: CaseFolder, change: Callable[[CaseRecord | None], CaseRecord | None]) -> None:
    """Writes nothing if nothing changes. `change` gets the record; if that is damaged, the last that was seen."""
    with case.locked():
        stored: CaseRecord | None
        before: CaseRecord | None
        try:
            stored = before = case.store_adopted().record
        except NewerFormatError:
            raise
        except DataError:
            stored = None
            before = read_entry(case).record if case.path.exists() else None
        record = change(before)
        if record is not None and record != stored:
            case.write_record(record)


def has_detection(case: CaseFolder, key: str) -> bool:
    """Whether a detection of that key is stored, and can be read."""
    with suppress(DataError):
        case.findings_of(case.detection(key))
        return True
    return False


def store_detection(case: CaseFolder, key: str, detection: Detection, findings: Findings) -> None:
    """Stores it with its anatomy. It counts once `choose_detection` has named it."""
    if findings.anatomy:
        case.cache.save_anatomy(key, findings.anatomy)
    with case.locked():
        case.write_detection(key, detection)


def choose_detection(case: CaseFolder, key: str, source: Input, report_options: ReportOptions) -> None:
    """Makes a stored detection the case's current one. Another than before is written only in the forms now asked."""

    def change(record: CaseRecord | None) -> CaseRecord:
        record = record or CaseRecord(input=source)
        kept = record.report_options if record.current == key else record.report_options.but(write=())
        # Nothing says that other voxels at the same path, with no patient's id, are still the same patient's.
        is_other_scan = record.input.fingerprint not in (None, source.fingerprint) and not source.has_patient
        return CaseRecord(
            input=source,
            detections=tuple(dict.fromkeys([*record.detections, key])),
            current=key,
            report_options=(kept.but(risk_factors=ReportOptions().risk_factors) if is_other_scan else kept).updated(
                report_options
            ),
            patient=Membership() if is_other_scan else record.patient,
        )

    _change_record(case, change)


def withdraw_detection(case: CaseFolder) -> None:
    """For an input that has changed and could not be searched: the old result must not pass for its own."""
    _change_record(case, lambda record: record and record.but(current=None))


def join_patient(
    case: CaseFolder, links: Collection[str], day: date | None = None, leaves_others: bool = False
) -> None:
    """Says whose scan a case is and, if its own date is not to count, of which day."""

    def change(record: CaseRecord | None) -> CaseRecord | None:
        if record is None:
            return None
        kept = () if leaves_others else record.patient.links
        return record.but(patient=Membership(links=tuple(sorted({*kept, *links})), day=day or record.patient.day))

    _change_record(case, change)


def move_case(case: CaseFolder, name: str) -> None:
    """Gives it another name, with all its facts."""
    with case.locked():
        if case.reviewed_manifest.names():
            case.reviewed_manifest.save()
        case.path.rename(case.root / name)
    if (case.reviewed / MANIFEST).exists():
        with suppress(OSError):  # If not, its reviewed outputs are derived again.
            case.reviewed.rename(case.reviewed.with_name(name))
