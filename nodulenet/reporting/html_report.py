"""`report.html`: one page that needs nothing but a browser."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from nodulenet.core.about import NOTICE, __version__
from nodulenet.core.attributes import Attribute
from nodulenet.core.errors import own_words
from nodulenet.core.files import write_text
from nodulenet.core.findings import Findings
from nodulenet.core.records import digest_of
from nodulenet.core.scan import Scan
from nodulenet.reporting.overview import projections, radiographs
from nodulenet.reporting.pages import render
from nodulenet.reporting.remarks import by_importance, by_need_to_show
from nodulenet.reporting.report_text import SUPERSEDED, report_text
from nodulenet.reporting.result import Result
from nodulenet.reporting.views import PIXELS, WINDOWS, View, nodule_views, outline_digest

_PICTURE_BYTES = 3_400_000  # keeps the page under 5 MB, to go by mail
_PATIENT_LABELS = {"patient_name": "Patient", "patient_id": "Patient ID", "study_date": "Study date"}


def _patient(about: Mapping[str, Any]) -> dict[str, str]:
    return {label: about[key].replace("^", " ").strip() for key, label in _PATIENT_LABELS.items() if about.get(key)}


def _drawn(result: Result, what: object, draw: Callable[[], Any]) -> Any:
    key = digest_of(result.findings.source.get("reference"), result.findings.grid.as_lists(), what)
    if (picture := result.pictures.get(key)) is None:
        picture = result.pictures[key] = draw()
    return picture


def _pictures(result: Result, scan: Scan) -> dict[int, list[View]]:
    """By label, of the most important nodules, as many as there is room for."""
    pictures: dict[int, list[View]] = {}
    used = 0
    for nodule in by_need_to_show(by_importance(result.findings)):
        views = _drawn(result, outline_digest(nodule), partial(nodule_views, scan, nodule))
        used += sum(view.page_bytes for view in views)
        if used > _PICTURE_BYTES and pictures:
            break
        pictures[nodule.label] = views
    return pictures


def _columns(findings: Findings) -> list[Attribute]:
    """The attributes that are shown, and that some nodule has."""
    facts = (fact for nodule in findings for fact in nodule.facts())
    known = {attribute.name for attribute, value in facts if attribute.is_shown and value is not None}
    every = {attribute.name: attribute for nodule in findings for attribute, _ in nodule.facts()}
    return [attribute for name, attribute in every.items() if name in known]


def _page(result: Result, about: Mapping[str, Any]) -> str:
    findings = result.findings
    scan = result.scan
    shown = str if result.identify else own_words
    return render(
        "report.html",
        title=findings.scan_id if result.identify else f"Chest CT {about.get('reference', '')}",
        patient=_patient(about) if result.identify else {},
        warnings=[shown(warning) for warning in findings.warnings],
        comparison=[shown(line) for line in findings.comparison],
        notes=[shown(note) for note in findings.notes],
        findings=findings,
        nodules=by_importance(findings),
        columns=_columns(findings),
        text=report_text(findings, bool(result.links.current)),
        links=result.links,
        superseded=SUPERSEDED,
        projections=projections(_drawn(result, "overview", partial(radiographs, scan)), findings) if scan else [],
        pictures=_pictures(result, scan) if scan else {},
        pixels=PIXELS,
        windows=WINDOWS,
        notice=NOTICE,
        version=__version__,
    )


def render_report(scan: Scan, findings: Findings, identify: bool = False) -> str:
    """Unless `identify` is set, no text from the scan's files or its path is on the page: any may name a patient."""
    return _page(Result(scan, findings, identify), scan.describe(identify))


def write_report(result: Result, path: Path) -> None:
    """Without the scan, the page has no pictures."""
    write_text(path, _page(result, result.findings.source))
