"""Comparing scans in memory."""

from collections.abc import Sequence
from datetime import date
from functools import partial
from typing import Any

from nodulenet.core.errors import UsageError
from nodulenet.core.scan import Scan
from nodulenet.followup.alignment import Alignment, RegistrationError
from nodulenet.followup.dates import parsed_date, required_dates
from nodulenet.followup.guidelines import guideline_named
from nodulenet.followup.probes import Place, Probe, probe_scan
from nodulenet.followup.registration import register
from nodulenet.followup.thumbnail import CELL_MM, thumbnail_of
from nodulenet.followup.tracking import follow, set_aside, sort_into_persons
from nodulenet.followup.tracks import FollowUp
from nodulenet.followup.visit import Visit, personal_marks
from nodulenet.inference.detector import Detector
from nodulenet.io.scans import read_scan


def _probe(scan: Scan, detector: Detector, places: Sequence[Place]) -> list[Probe]:
    return probe_scan(scan, places, detector) if places else []


def compare(
    scans: Sequence[Any], detector: Detector, dates: Sequence[date | str] | None = None, guideline: str | None = None
) -> FollowUp:
    """Follows the nodules through a patient's scans.

    A scan that proves to be of another person is set aside, with a warning.

    Args:
        scans: Two or more of anything that `read_scan` takes, in any order.
        detector: Measures all of them.
        dates: Each scan's date, such as `"2024-02-29"`. The default is its DICOM study date.
        guideline: `lung-rads` or `fleischner`, to give each nodule and scan a category.

    Returns:
        Each scan's findings, oldest first, and a track for each nodule with its growth.
    """
    if len(scans) < 2 or (dates is not None and len(dates) != len(scans)):
        raise UsageError("Comparing needs two scans or more and, if dates are given, one for each.")
    if guideline:
        guideline_named(guideline)
    read = [read_scan(source) for source in scans]
    if len({scan.dicom.text("PatientID") for scan in read if scan.dicom} - {None}) > 1:
        raise RegistrationError("The scans have different patient ids, so they were not compared.")
    found = {f"{scan.id} (scan {number})": detector(scan) for number, scan in enumerate(read, 1)}
    days = required_dates(found, dict(zip(found, map(parsed_date, dates or ()))))
    visits = [
        Visit(findings.as_measured(), days[name], partial(_probe, scan, detector), guideline, personal_marks(scan))
        for scan, (name, findings) in zip(read, found.items())
    ]
    thumbnails = {
        id(visit): thumbnail_of(scan, detector.lung_cells(scan, CELL_MM)) for visit, scan in zip(visits, read)
    }

    def align(earlier: Visit, later: Visit) -> Alignment:
        return register(thumbnails[id(earlier)], thumbnails[id(later)])

    persons = sort_into_persons(visits, align)
    if len(persons[0].visits) < 2:
        raise RegistrationError(persons[0].doubt)
    return follow(persons[0], set_aside(persons[0], persons))
