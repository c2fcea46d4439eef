"""Taking over the studies of a version 1 queue, so that upgrading sends nothing again."""

from contextlib import suppress
from pathlib import Path

import pydicom
from pydicom.errors import InvalidDicomError

from nodulenet.reporting.results.adding import join_patient
from nodulenet.reporting.results.folder import ResultsFolder
from nodulenet.service.database import Database
from nodulenet.service.outbox import Delivered, Outbox
from nodulenet.service.queue import Queue
from nodulenet.service.settings import NodeSettings
from nodulenet.service.studies import Revision, State, basis_of

_REPORT = "sr.dcm"


def _report_uids(places: list[Path]) -> tuple[str, str] | None:
    for path in places:
        with suppress(OSError, InvalidDicomError, AttributeError):
            report = pydicom.dcmread(path)
            return str(report.SeriesInstanceUID), str(report.SOPInstanceUID)
    return None


def adopt_old_studies(database: Database, settings: NodeSettings) -> None:
    """What each has sent or owes counts as true of the facts as they are. It may be repeated, as after a kill."""
    queue = Queue(database)
    studies = [study for row in database.rows("SELECT study FROM unadopted") if (study := queue.study(row["study"]))]
    if not studies:
        return
    results = ResultsFolder(settings.output)
    results.upgrade()
    for study in studies:
        with suppress(LookupError):
            join_patient(results.catalogue.case(study.id), [study.patient] if study.patient else [], leaves_others=True)
    facts = {name: patient.digests for patient in results.catalogue.patients() for name in patient.names}
    with database.transaction() as tables:
        for study in studies:
            deliveries = Outbox(database).of_study(study.id)
            files = tuple(dict.fromkeys(delivery.file for delivery in deliveries))
            reports = [settings.state_folder / file for file in files if file.endswith(_REPORT)]
            report = _report_uids([*reports, settings.output / study.id / _REPORT])
            current = Revision(content="", files=files, report=report).model_dump_json() if files else None
            is_offered = any(delivery.state == Delivered.SENT for delivery in deliveries)
            own = facts.get(study.id, {})
            # A held one may have been signed off meanwhile, so it gets no basis, and is looked at again.
            basis = basis_of(study.id, own, queue.dates(own)) if study.state == State.DONE else ""
            statement = "UPDATE studies SET current = ?, offered = ?, basis = ? WHERE id = ?"
            tables.execute(statement, (current, current if is_offered else None, basis, study.id))
        tables.execute("DELETE FROM unadopted")
