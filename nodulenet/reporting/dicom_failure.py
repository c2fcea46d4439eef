"""An SR and a picture that say that a study could not be processed. They need only one of its headers."""

from collections.abc import Sequence

import highdicom as hd
from pydicom import Dataset

from nodulenet import NOTICE
from nodulenet.core.scan import uid_from
from nodulenet.io.dicom.files import text_of
from nodulenet.reporting.captures import as_capture, text_page
from nodulenet.reporting.dicom_objects import new_series, report_root
from nodulenet.reporting.dicom_sources import add_identity, bare_source

_NOT_SEARCHED = "This study could not be processed. It was not searched, and may hold nodules."


def failure_objects(header: Dataset, remarks: Sequence[str]) -> dict[str, Dataset]:
    source = bare_source(header)
    content = uid_from(source.StudyInstanceUID, text_of(header, "PatientID"), remarks)
    root = report_root(uid_from("nodulenet"), [], [_NOT_SEARCHED, *remarks, NOTICE])
    page = text_page("COULD NOT BE PROCESSED", [_NOT_SEARCHED, "The report gives the reason."], is_alarm=True)
    objects = {
        "sr": hd.sr.Comprehensive3DSR(
            evidence=[source], content=root, **new_series(content, 9002, "FAILED: no nodule search")
        ),
        "capture-1": as_capture(page, source.StudyInstanceUID, new_series(content, 9003, "FAILED: no nodule search")),
    }
    for dataset in objects.values():
        add_identity(dataset, header)
    return objects
