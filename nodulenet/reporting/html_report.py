"""`report.html`: one page that needs nothing but a browser."""

from pathlib import Path

from nodulenet import NOTICE, __version__
from nodulenet.base.errors import own_words
from nodulenet.base.files import write_text
from nodulenet.core.findings import Findings
from nodulenet.core.scan import Scan
from nodulenet.reporting.overview import projections
from nodulenet.reporting.pages import render
from nodulenet.reporting.result import Result
from nodulenet.reporting.views import PIXELS, WINDOWS, View, nodule_views

_PICTURE_BYTES = 3_500_000  # keeps the page under 5 MB, to go by mail


def _patient(scan: Scan) -> dict[str, str]:
    about = scan.describe(identify=True)
    names = {"Patient": "patient_name", "Patient ID": "patient_id", "Study date": "study_date"}
    return {label: about[key].replace("^", " ").strip() for label, key in names.items() if about[key]}


def render_report(scan: Scan, findings: Findings, identify: bool = False) -> str:
    """Unless `identify` is set, no text from the scan's files or its path is on the page: any may name a patient."""
    shown = str if identify else own_words
    pictures: dict[int, list[View]] = {}
    used = 0
    for nodule in findings:
        views = nodule_views(scan, nodule)
        used += sum(sum(map(len, [*view.images.values(), *view.outlines])) + 100 * len(view.captions) for view in views)
        if used > _PICTURE_BYTES and pictures:
            break
        pictures[nodule.label] = views
    return render(
        "report.html",
        title=scan.id if identify else f"Chest CT {scan.reference}",
        patient=_patient(scan) if identify else {},
        warnings=[shown(warning) for warning in findings.warnings],
        comparison=[shown(line) for line in findings.comparison],
        notes=[shown(note) for note in findings.notes],
        scan=scan,
        findings=findings,
        projections=projections(scan, findings),
        pictures=pictures,
        pixels=PIXELS,
        windows=WINDOWS,
        notice=NOTICE,
        version=__version__,
    )


def write_report(result: Result, path: Path) -> None:
    write_text(path, render_report(result.scan, result.findings, result.identify))
