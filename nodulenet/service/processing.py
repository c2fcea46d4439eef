"""What the worker does with one study: from its images to the objects that go back."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nodulenet.base.errors import NoduleNetError, ScanError, quoted
from nodulenet.base.files import replacing
from nodulenet.core.findings import Findings
from nodulenet.core.output_kinds import FOLLOWUP_FILES, KINDS
from nodulenet.core.scan import Scan
from nodulenet.inference.detector import Detector
from nodulenet.io.cases import Case, find_cases
from nodulenet.io.dicom.files import DicomFile, read_headers
from nodulenet.io.dicom.series import is_ct_slice
from nodulenet.jobs.job import Job, Options
from nodulenet.jobs.patients import PatientJobs
from nodulenet.pipeline.region import NARROWEST_CHEST_MM
from nodulenet.reporting.captures import captures_of
from nodulenet.reporting.cohort import FAILED as FAILED_JOB
from nodulenet.reporting.dicom_failure import failure_objects
from nodulenet.reporting.dicom_objects import DicomObjects
from nodulenet.reporting.followup_files import Pictured, write_followups
from nodulenet.review.decisions import Review
from nodulenet.service.inbox import digest_of, images_folder
from nodulenet.service.queue import DONE, FAILED, HELD, SKIPPED, Verdict
from nodulenet.service.settings import NodeSettings

_MOST_PRIORS = 2
_CELL_MM = 4.0
_AERATED_HU = -400
_LEAST_LUNG_MM3 = 10e3
_REPLACES = "This result replaces an earlier one for this study."
EarlierStudies = Callable[[str, str], list[dict[str, Any]]]


@dataclass(frozen=True)
class Task:
    study: str
    content: str  # of what was last given out for it
    failure: str = ""  # If set, the study is not tried again, and only this is reported.


class StudyRun:
    def __init__(self, task: Task, settings: NodeSettings, detector: Detector, earlier_studies: EarlierStudies) -> None:
        self.task = task
        self.settings = settings
        self.detector = detector
        self.earlier_studies = earlier_studies
        options = Options(settings.threshold, identify=settings.identify, guideline=settings.guideline)
        self.options = options.checked(detector)
        self._replacing = [_REPLACES] if task.content else []

    def _case(self, study: str) -> Case:
        cases = find_cases(images_folder(self.settings, study))
        problem = f"it holds {len(cases)} scans, and a job is one. Send each on its own." if len(cases) > 1 else None
        return replace(cases[0], id=study, problem=problem or cases[0].problem)

    @cached_property
    def case(self) -> Case:
        return self._case(self.task.study)

    @cached_property
    def files(self) -> list[DicomFile]:
        return list(self.case.headers) or read_headers(list(self.case.locations))[0]

    def verdict(self) -> Verdict:
        if self.task.failure:
            return self._failed(self.task.failure)
        if self.files and not self.case.damaged and not any(map(is_ct_slice, self.files)):
            return Verdict(SKIPPED, "It holds no CT slices.")
        if sum(file.frame_count for file in self.files) == 1:
            return Verdict(SKIPPED, "It holds a single slice.")
        try:
            return self._processed()
        except NoduleNetError as error:
            return self._failed(str(error).removeprefix(f"{self.case.path}: "))

    def _patient(self, scan: Scan) -> str:
        """Ids alone are reused, between hospitals and by mistake."""
        keywords = ("PatientID", "IssuerOfPatientID", "PatientBirthDate")
        return digest_of(*map(scan.dicom.text, keywords)) if scan.dicom and scan.dicom.text("PatientID") else ""

    def _lacks_lungs(self, scan: Scan) -> bool:
        """As a head or a pelvis does. A crop is too narrow to tell, and is searched."""
        axial = scan.axial()
        if (axial.grid.spacing * axial.grid.shape)[1:].min() < NARROWEST_CHEST_MM:
            return False
        cells = np.argwhere(self.detector.lung_cells(scan, _CELL_MM))
        voxels = np.minimum((cells + 0.5) * _CELL_MM / axial.grid.spacing, np.subtract(axial.grid.shape, 1))
        aerated = np.count_nonzero(axial.hu[tuple(voxels.astype(int).T)] < _AERATED_HU)
        return bool(aerated * _CELL_MM**3 < _LEAST_LUNG_MM3)

    def _processed(self) -> Verdict:
        job = Job(self.case, self.settings.output, self.detector, self.options)
        scan = job.read()
        if self._lacks_lungs(scan):
            return Verdict(SKIPPED, "Its CT shows no lungs.")
        patient = self._patient(scan)
        date = scan.describe()["study_date"] or ""
        findings = self._compared(job, scan, self.earlier_studies(patient, date))
        about = Verdict(DONE, f"Nodules: {len(findings)}.", patient, date)
        if self.settings.hold_for_review:
            review = Review.load(job.folder)
            if review.progress != "fully read":
                return replace(about, state=HELD)
            findings = review.reviewed()
        if scan.dicom is None:
            return about
        content = DicomObjects(scan, findings).content
        files = () if content == self.task.content else self._saved(content, self._objects(scan, findings))
        self._copy_sent(content, job.folder)
        return replace(about, content=content, files=files)

    def _objects(self, scan: Scan, findings: Findings) -> dict[str, Any]:
        objects = DicomObjects(scan, replace(findings, warnings=(*self._replacing, *findings.warnings)))
        segmentation = objects.segmentation() if len(findings) else None
        captures = {f"capture-{number}": capture for number, capture in enumerate(captures_of(objects), 1)}
        return {"seg": segmentation, "sr": objects.report(segmentation), **captures}

    def _copy_sent(self, content: str, folder: Path) -> None:
        """The result folder has the SEG and the SR just as the PACS has them."""
        revisions = (self.settings.state_folder / "outbox" / self.task.study).glob(f"{digest_of(content)}-*")
        newest = max(revisions, key=os.path.getmtime, default=None)
        for name in KINDS["dicom"].files:
            (folder / name).unlink(missing_ok=True)
            if newest and (newest / name).exists():
                with replacing(folder / name) as partial:
                    shutil.copyfile(newest / name, partial)

    def _finished(self, job: Job, scan: Scan, findings: Findings) -> Findings:
        outcome = job.finish(scan, findings)
        if outcome.status == FAILED_JOB or outcome.is_incomplete:
            raise OSError("its result cannot be written")  # which is tried again
        return findings

    def _compared(self, job: Job, scan: Scan, priors: list[dict[str, Any]]) -> Findings:
        """With the patient's earlier studies, if there are any. A comparison that fails leaves the plain result."""
        findings = job.stored_or_detected(scan)
        kept = [prior for prior in priors if prior["has_images"]][:_MOST_PRIORS]
        for name in FOLLOWUP_FILES:
            (job.folder / name).unlink(missing_ok=True)
        if not priors:
            return self._finished(job, scan, job.graded(findings))
        try:
            if not kept:
                raise ScanError("its images are no longer kept")
            jobs = PatientJobs(
                [Job(self._case(prior["id"]), self.settings.output, self.detector, self.options) for prior in kept]
            )
            followup = jobs.compared_with(job, scan, findings)
        except NoduleNetError as error:
            remark = f"There is an earlier study, of {priors[0]['date']}, and it was not compared: {quoted(error)}"
            return self._finished(job, scan, job.graded(replace(findings, comparison=(remark,))))
        findings = self._finished(job, scan, followup.findings[-1])
        pictured = Pictured.of(followup, lambda name: scan if name == scan.id else jobs.read(name))
        write_followups(job.folder, [pictured], identify=self.settings.identify)
        return findings

    def _failed(self, reason: str) -> Verdict:
        """The PACS is told, so that silence is never taken for "no nodule"."""
        content = digest_of(FAILED, reason)
        if self.files and content != self.task.content:
            with suppress(Exception):  # Its headers may be just what is wrong with it.
                remarks = [reason, *self._replacing]
                files = self._saved(content, failure_objects(self.files[0].header, remarks))
                return Verdict(FAILED, reason, content=content, files=files)
        return Verdict(FAILED, reason)

    def _saved(self, content: str, objects: dict[str, Any]) -> tuple[str, ...]:
        """Each revision has a folder of its own, so none changes while it is being sent."""
        folder = f"outbox/{self.task.study}/{digest_of(content)}-{digest_of(self.task.content)}"
        saved = {f"{folder}/{name}.dcm": dataset for name, dataset in objects.items() if dataset}
        for file, dataset in saved.items():
            with replacing(self.settings.state_folder / file, durable=True) as partial:
                dataset.save_as(partial)
        return tuple(saved)
