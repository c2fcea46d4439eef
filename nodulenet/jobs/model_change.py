"""After a change of model, a patient's other scans are searched again, so that growth compares like with like."""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from nodulenet.core.about import __version__
from nodulenet.core.errors import DataError, NoduleNetError
from nodulenet.followup.visit import personal_marks
from nodulenet.inference.detector import Detector
from nodulenet.reporting.results import adding
from nodulenet.reporting.results.case import Facts
from nodulenet.reporting.results.folder import ResultsFolder
from nodulenet.reporting.results.records import Detection, SearchSettings

_logger = logging.getLogger(__name__)


def _is_made_by(facts: Facts, detector: Detector) -> bool:
    views = facts.detection.settings.views if facts.detection.settings else None
    return facts.findings.model_sha256 == detector.model.sha256 and views in (None, detector.views)


def _settings_for(facts: Facts, detector: Detector, threshold: float | None) -> SearchSettings:
    """The settings of a case's own search, with another model."""
    own = facts.detection.settings
    return SearchSettings(
        package_version=__version__,
        model_sha256=detector.model.sha256,
        precision=str(detector.precision),
        threshold=threshold,
        views=detector.views,
        whole_volume=own is not None and own.whole_volume,
        series=own.series if own else None,
        identify="patient_id" in facts.findings.source,
        points=own.points if own else None,
        input_stamp=own.input_stamp if own else None,
    )


def _search_again(results: ResultsFolder, facts: Facts, detector: Detector, threshold: float | None) -> None:
    settings = _settings_for(facts, detector, threshold)
    if not adding.has_detection(facts.case, settings.key):
        scan = results.resources.scan(facts)
        if settings.points is None:
            findings = detector(scan, threshold, whole_volume=settings.whole_volume)
        else:
            findings = detector.measure(scan, settings.points)
        findings = replace(findings, source=scan.describe(settings.identify))
        detection = Detection(settings=settings, findings=findings.document(), personal=personal_marks(scan))
        adding.store_detection(facts.case, settings.key, detection, findings)
        results.resources.keep(scan, findings)
    adding.choose_detection(facts.case, settings.key, facts.record.input, facts.record.report_options)


def search_other_scans_again(
    results: ResultsFolder, names: Collection[str], detector: Detector, threshold: float | None
) -> None:
    """Searches again those scans of the same patients as the cases `names` that another model has searched.

    A scan whose images are gone keeps its result, and is then not compared with the others.
    """
    for patient in results.catalogue.patients():
        if len(patient.entries) == 1 or set(patient.names).isdisjoint(names):
            continue
        cases = []
        for entry in patient.entries:
            with suppress(DataError):
                cases.append(entry.case.facts(entry.case.header()))
        if not any(facts.case.name in names and _is_made_by(facts, detector) for facts in cases):
            continue
        for facts in (facts for facts in cases if not _is_made_by(facts, detector)):
            try:
                _search_again(results, facts, detector, threshold)
                _logger.warning(f"{facts.case.name} was measured by another model, so it was searched again.")
            except NoduleNetError as error:
                _logger.warning(f"{facts.case.name} was measured by another model, and cannot be compared. {error}")
