"""LIDC-IDRI as downloaded: DICOM series, with the readers' XML anywhere below the root."""

import re
from pathlib import Path

from nodulenet.core.config import DataConfig
from nodulenet.io.cases import Case
from nodulenet.io.datasets.folder import with_tables
from nodulenet.io.datasets.lidc_xml import series_of
from nodulenet.io.datasets.records import Dataset, ReadersXml, Record
from nodulenet.io.dicom.files import Location, read_headers, walk


def _is_resubmission(path: Path) -> bool:
    return re.search("resubmi|correct", str(path), re.IGNORECASE) is not None


def read_lidc(root: Path, config: DataConfig) -> Dataset:
    """The CT series that have a reading. A case's id is its series UID, as in LUNA16."""
    paths = walk(root)
    # Some series have several files. Resubmissions come last, and so are the ones that stay.
    tables = [path for path in paths if path.suffix.lower() == ".xml"]
    tables.sort(key=lambda path: _is_resubmission(path.relative_to(root)))
    readings = {uid: path for path in tables if (uid := series_of(path))}
    folders: dict[Path, list[Location]] = {}
    for path in paths:
        folders.setdefault(path.parent, []).append(Location(path))
    records = []
    unread = 0
    for folder, locations in folders.items():
        files, damaged = read_headers(locations)
        for uid in sorted({file.text("SeriesInstanceUID") for file in files if file.text("Modality") == "CT"}):
            own = [file for file in files if file.text("SeriesInstanceUID") == uid]
            if uid not in readings:
                unread += 1
                continue
            case = Case(uid, folder, tuple(file.location for file in own), tuple(damaged.values()))
            patient = own[0].text("PatientID") or None
            records.append(Record(uid, case, ReadersXml(readings[uid], config.min_readers), patient=patient))
    notes = [f"{unread} CT series have no XML, and are left out."] if unread else []
    return with_tables(Dataset(records, notes=notes), root, config)
