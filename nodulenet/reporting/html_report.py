"""`report.html`: one page that needs nothing but a browser."""

import re

from jinja2 import Environment, PackageLoader, StrictUndefined

from nodulenet import __version__
from nodulenet.findings import NOTICE, Findings
from nodulenet.reporting.views import PIXELS, WINDOW_LEVEL, WINDOW_WIDTH, View, nodule_views, projections
from nodulenet.scan import Scan

_PICTURE_BYTES = 3_500_000  # keeps the page under 5 MB, to go by mail
_PAGES = Environment(loader=PackageLoader("nodulenet.reporting", "page"), autoescape=True, undefined=StrictUndefined)


def _patient(scan: Scan) -> dict[str, str]:
    header = scan.dicom.headers[0] if scan.dicom else {}
    names = {"Patient": "PatientName", "Patient ID": "PatientID", "Study date": "StudyDate"}
    return {
        label: str(header.get(keyword)).replace("^", " ").strip()
        for label, keyword in names.items()
        if header.get(keyword)
    }


def _names_patient(text: str, patient: dict[str, str]) -> bool:
    words = [*re.findall(r"[^\W_]{3,}", patient.get("Patient", "")), patient.get("Patient ID", "")]
    return any(len(word) >= 3 and word.casefold() in text.casefold() for word in words)


def render_report(scan: Scan, findings: Findings, identify: bool = False) -> str:
    """Unless `identify` is set, the page names no patient, also not through a folder named after one."""
    patient = _patient(scan)
    pictures: dict[int, list[View]] = {}
    used = 0
    for nodule in findings:
        views = nodule_views(scan, nodule)
        used += sum(len(view.image) + sum(map(len, view.outlines)) + 100 * len(view.captions) for view in views)
        if used > _PICTURE_BYTES:
            break
        pictures[nodule.label] = views
    return _PAGES.get_template("report.html").render(
        title=scan.id if identify or not _names_patient(scan.id, patient) else "Chest CT",
        patient=patient if identify else {},
        scan=scan,
        findings=findings,
        projections=projections(scan, findings),
        pictures=pictures,
        pixels=PIXELS,
        window=(WINDOW_LEVEL, WINDOW_WIDTH),
        notice=NOTICE,
        version=__version__,
    )
