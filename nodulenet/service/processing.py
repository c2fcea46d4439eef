"""What the worker does with one study: from its images to facts, and from all facts to the objects that go back."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from nodulenet.core.errors import DataError, NoduleNetError, ScanError
from nodulenet.core.findings import Findings
from nodulenet.core.output_kinds import DEFAULT_OUTPUTS
from nodulenet.core.scan import Scan
from nodulenet.inference.detector import Detector
from nodulenet.io.cases import Case, find_cases
from nodulenet.io.dicom.files import DicomFile, read_headers
from nodulenet.io.dicom.series import is_ct_slice
from nodulenet.jobs.job import Job, Options
from nodulenet.jobs.model_change import search_other_scans_again
from nodulenet.jobs.naming import input_of
from nodulenet.model.pipeline.region import NARROWEST_CHEST_MM
from nodulenet.reporting.dicom.failure import failure_content, failure_objects
from nodulenet.reporting.dicom.series import DicomResult, Predecessor, digest_of_findings
from nodulenet.reporting.results.adding import join_patient
from nodulenet.reporting.results.conclusions import Conclusion
from nodulenet.reporting.results.folder import ResultsFolder
from nodulenet.reporting.results.records import NO_GUIDELINE
from nodulenet.service.inbox import images_folder
from nodulenet.service.patients import links_of, unused_priors
from nodulenet.service.revisions import Objects, objects_of, revision_for
from nodulenet.service.series_rules import chosen_by
from nodulenet.service.settings import NodeSettings
from nodulenet.service.studies import State, Study, StudyResult, Transfer

_CELL_MM = 4.0
_AERATED_HU = -400
_PLAIN_AIR_HU = -950  # Where there are no lungs, their outline may stray outside the body.
_LEAST_LUNG_MM3 = 10e3
_BROKEN_OFF = "Its transfer broke off, and part of the scan seems to be missing."
_FEWER_SLICES = "Part of it came again after its images were deleted. The result from the whole scan is kept."
_IMAGES_GONE = "Its result has changed, and cannot be sent: the images are deleted. Send the study again."


class _NotAChestCT(ScanError):
    """A study that is no chest CT. That is no failure."""


def _lacks_lungs(scan: Scan, findings: Findings) -> bool:
    """As a head or a pelvis does. A crop is too narrow to tell, and is searched."""
    axial = scan.axial()
    if findings.anatomy is None or (axial.grid.spacing * axial.grid.shape)[1:].min() < NARROWEST_CHEST_MM:
        return False
    cells = np.argwhere(findings.anatomy.lung_cells(_CELL_MM))
    voxels = np.minimum((cells + 0.5) * _CELL_MM / axial.grid.spacing, np.subtract(axial.grid.shape, 1))
    hu = axial.hu[tuple(voxels.astype(int).T)]
    aerated = np.count_nonzero((hu > _PLAIN_AIR_HU) & (hu < _AERATED_HU))
    return bool(aerated * _CELL_MM**3 < _LEAST_LUNG_MM3)


def _has_whole_lungs(scan: Scan, findings: Findings) -> bool:
    """Both end within the scan, and no slice is missing between."""
    if findings.anatomy is None or (scan.dicom and scan.dicom.resampled):
        return False
    return bool(findings.anatomy.is_lung.any() and not findings.anatomy.is_lung[[0, -1]].any())


def _one_case(cases: list[Case]) -> Case:
    """Where some series came again under a corrected patient id, those count."""
    series = [{file.text("SeriesInstanceUID") for file in case.headers} for case in cases]
    is_one_study = len({case.study for case in cases}) == 1
    if len(cases) == 1 or (is_one_study and all(series) and len(set().union(*series)) == sum(map(len, series))):
        return max(cases, key=lambda case: max((path.stat().st_mtime_ns for path in case.files()), default=0))
    return replace(cases[0], problem=f"it holds {len(cases)} scans, but a job takes only one. Send each separately.")


class StudyRun:
    """One taking up of one study."""

    def __init__(self, study: Study, settings: NodeSettings, detector: Detector, results: ResultsFolder) -> None:
        self.study = study
        self.settings = settings
        self.detector = detector
        self.results = results

    @cached_property
    def _case(self) -> Case:
        return replace(_one_case(find_cases(images_folder(self.settings, self.study.id))), id=self.study.id)

    @cached_property
    def _files(self) -> list[DicomFile]:
        return list(self._case.headers) or read_headers(list(self._case.locations)).files

    @cached_property
    def _job(self) -> Job:
        case = self._case
        if chosen := chosen_by(self.settings.series, self._files):
            case = replace(case, locations=tuple(file.location for file in chosen), headers=tuple(chosen))
        options = Options(
            threshold=self.settings.threshold,
            write=(*DEFAULT_OUTPUTS, "text", "dicom") if self._files else (*DEFAULT_OUTPUTS, "text"),
            identify=self.settings.identify,
            guideline=self.settings.guideline or NO_GUIDELINE,
            grading_threshold=self.settings.grading_threshold,
        )
        job = Job(case, input_of(case, self.results.root), self.results, self.detector, options.checked(self.detector))
        job.report_options = job.report_options.but(has_own_followup=True)
        return job

    def run(self, failure: str = "") -> StudyResult:
        """With a `failure`, the study is not tried again, and only that is reported."""
        if failure:
            return self._failed(NoduleNetError(failure))
        try:
            return self._searched() if self.study.has_new_images else self._concluded()
        except NoduleNetError as error:
            return self._failed(error)

    def _slices_of_lost_result(self) -> int:
        """Of a result whose own images are deleted; or 0."""
        with suppress(DataError):
            folder = self._job.folder
            return folder.facts(folder.header()).findings.grid.shape[0] if self.study.has_lost_images else 0
        return 0

    def _search(self) -> tuple[Scan, Findings]:
        files = self._files
        if files and not self._case.damaged and not any(map(is_ct_slice, files)):
            raise _NotAChestCT("It holds no CT slices.")
        if sum(file.frame_count for file in files) == 1:
            raise _NotAChestCT("It holds a single slice.")
        if files and not chosen_by(self.settings.series, files):
            raise _NotAChestCT("None of its series fits the rules.")
        scan, findings = self._job.search()
        if _lacks_lungs(scan, findings):
            raise _NotAChestCT("Its CT shows no lungs.")
        return scan, findings

    def _searched(self) -> StudyResult:
        """Part of a scan is never a result."""
        may_go_on = self.study.transfer == Transfer.UNFINISHED and any(map(is_ct_slice, self._files))
        least_slices = self._slices_of_lost_result()
        try:
            scan, findings = self._search()
        except ScanError as error:
            if least_slices:
                return self._concluded(_FEWER_SLICES)
            if may_go_on:
                return self._broken_off()
            if isinstance(error, _NotAChestCT):
                return StudyResult(State.SKIPPED, str(error))
            raise
        if scan.grid.shape[0] < least_slices:
            return self._concluded(_FEWER_SLICES)
        if may_go_on and not _has_whole_lungs(scan, findings):
            return self._broken_off()
        self._job.store(scan, findings)
        self.results.resources.keep(scan, findings)
        links = links_of(scan, self._job.folder, self.results)
        join_patient(self._job.folder, links, leaves_others=True)
        search_other_scans_again(self.results, [self.study.id], self.detector, self._job.options.threshold)
        return replace(self._concluded(), patient=next(iter(links), ""), is_searched=True)

    def _broken_off(self) -> StudyResult:
        if time.time() < self.study.arrived + self.settings.broken_transfer_seconds:
            return StudyResult(State.WAITING, f"{_BROKEN_OFF} Waiting for the rest.")
        raise ScanError(f"{_BROKEN_OFF} Send it again; or retry, to search what is there.")

    def _is_held(self, conclusion: Conclusion) -> bool:
        """Nothing goes out under a reader's name that the reader has not seen."""
        needs_review = self.settings.hold_for_review or self.study.needs_review
        return needs_review if conclusion.readable.sign_off is None else conclusion.is_outdated

    def _concluded(self, remark: str = "") -> StudyResult:
        name = self.study.id
        try:
            compared = self.results.catalogue.patient_of(name).names
            self.results.catalogue.case(name).note_unused_priors(unused_priors(self.study, compared))
            # Taken before the conclusion, so that a fact that comes in between leads to another look.
            facts = self.results.catalogue.patient_of(name).digests
        except LookupError as error:
            raise DataError("Its result is no longer in the results folder. Retry, to search it again.") from error
        if self.results.derive_case(name, tries_again=True).found.outcome.is_incomplete:
            raise OSError("its result cannot be written")  # which is tried again
        conclusion = self.results.conclusion(name)
        findings = conclusion.read
        message = f"Nodules: {len(findings)}. {remark}".strip()
        done = StudyResult(State.DONE, message, date=findings.source.get("study_date") or "", facts=facts)
        if isinstance(conclusion.reading, DataError):
            return replace(done, state=State.HELD, message=str(conclusion.reading))
        if self.study.is_prior:
            return replace(done, message=f"{message} It was fetched as a prior, so nothing is sent.")
        if self._is_held(conclusion):
            stale = "A destination holds an earlier result." if self.study.offered else ""
            return replace(done, state=State.HELD, message=" ".join([message, *findings.since_review, stale]).strip())
        if findings.source.get("series_uid") is None:
            return done
        return self._with_revision(done, conclusion)

    def _with_revision(self, done: StudyResult, conclusion: Conclusion) -> StudyResult:
        study = self.study
        findings = conclusion.read
        said = digest_of_findings(findings)
        scan = self.results.resources.scan_if_there(conclusion.facts)
        if scan is None:
            # One of an earlier release does not say what it said, and counts as true until a fact changes.
            is_unchanged = study.has_new_images and study.current and not study.current.said
            known = (study.current, study.offered)
            same = next((each for each in known if each and (each.said == said or is_unchanged)), None)
            return replace(done, revision=same) if same else replace(done, state=State.FAILED, message=_IMAGES_GONE)

        def make(predecessor: Predecessor | None) -> Objects:
            return objects_of(DicomResult(scan, findings, predecessor), self.settings.objects)

        content = DicomResult(scan, findings).content
        return replace(done, revision=revision_for(study, content, said, make, self.settings.state_folder))

    def _failed(self, error: NoduleNetError) -> StudyResult:
        """The PACS is told, so that silence is never taken for "no nodule"."""
        reason = str(error).removeprefix(f"{self._case.path}: ")
        failed = StudyResult(State.FAILED, reason)
        self._job.fail(error)
        # A result that stands must not be replaced for a fault of the node's own.
        is_still_true = self.study.offered and (not self.study.has_new_images or self._slices_of_lost_result())
        if self._files and not self.study.is_prior and not is_still_true:
            with suppress(Exception):  # Its headers may be just what is wrong with it.
                header = self._files[0].header
                make = partial(failure_objects, header, reason)
                revision = revision_for(
                    self.study, failure_content(header, reason), "", make, self.settings.state_folder
                )
                return replace(failed, revision=revision)
        return failed
