"""An SR and a picture that say that a study could not be processed. They need only one of its headers."""

import highdicom as hd
from pydicom import Dataset

from nodulenet.core.about import NOTICE
from nodulenet.core.records import digest_of
from nodulenet.core.scan import uid_from
from nodulenet.reporting.dicom.captures import as_capture, text_page
from nodulenet.reporting.dicom.report import REPLACES, previous_versions, report_root
from nodulenet.reporting.dicom.series import Predecessor, SeriesNumber, new_series
from nodulenet.reporting.dicom.sources import add_identity, bare_source, identity_of

_NOT_SEARCHED = "This study could not be processed. It was not searched, and may hold nodules."
_DESCRIPTION = "FAILED: no nodule search"


def failure_content(header: Dataset, reason: str) -> str:
    """A digest of what the notice says, and of whom."""
    return digest_of(bare_source(header).StudyInstanceUID, identity_of(header), reason)


def failure_objects(header: Dataset, reason: str, predecessor: Predecessor | None) -> dict[str, Dataset]:
    """By the names of their files."""
    source = bare_source(header)
    seed = digest_of(failure_content(header, reason), predecessor and predecessor.instance_uid)
    remarks = [_NOT_SEARCHED, reason, *([REPLACES] if predecessor else []), NOTICE]
    page = text_page("COULD NOT BE PROCESSED", [_NOT_SEARCHED, "The report gives the reason."], is_alarm=True)
    objects = {
        "sr": hd.sr.Comprehensive3DSR(
            evidence=[source],
            content=report_root(uid_from("nodulenet"), [], remarks),
            previous_versions=previous_versions(source.StudyInstanceUID, predecessor),
            **new_series(seed, SeriesNumber.REPORT, _DESCRIPTION),
        ),
        "capture-1": as_capture(page, source.StudyInstanceUID, new_series(seed, SeriesNumber.PICTURES, _DESCRIPTION)),
    }
    for dataset in objects.values():
        add_identity(dataset, header)
    return objects
