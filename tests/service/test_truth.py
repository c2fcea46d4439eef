"""The PACS holds the reader's last word, and never a result of part of a scan."""

import copy
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from pydicom.uid import generate_uid
from pynetdicom import AE
from starlette.testclient import TestClient
from support.dicom import slices_of
from support.nodes import Archive, InlineNode, encoded
from support.results import decided, items

from nodulenet import Detector, Findings, NoduleNetError
from nodulenet.core.phantom import make_followup
from nodulenet.core.scan import Grid, Scan
from nodulenet.reporting.remarks import headline, remarks_on_exam
from nodulenet.reporting.results.folder import ResultsFolder
from nodulenet.service.inbox import FullError, study_id
from nodulenet.service.listener import Listener
from nodulenet.service.routes import node_app
from nodulenet.service.settings import NodeSettings

pytestmark = pytest.mark.slow
EARLIER, LATER = "2.25.1", "2.25.2"


@pytest.fixture(scope="module")
def studies():
    """By study UID. One nodule doubles, one stays, one goes and one comes."""
    made = {}
    for scan, uid, day in zip(make_followup(0, (130.0, 150.0, 220.0)), (EARLIER, LATER), ("20240101", "20240719")):
        hu = scan.hu[:, ::2, ::2]
        coarse = Scan(hu, Grid(hu.shape, scan.grid.origin, scan.grid.steps * [[1], [2], [2]]))
        made[uid] = slices_of(coarse, StudyDate=day, StudyInstanceUID=uid)
    return made


def act(node, study, action, number=0, **content):
    """As a `review` in another process does: the node is not told."""
    root = node.settings.output
    decided(root, study, action, derives=False, id=items(root, study)[number].nodule.id, **content)


def state(node, study):
    return TestClient(node_app(node)).get(f"/api/jobs/{study}").json()["state"]


def test_a_revision_has_new_uids_and_names_its_predecessor(node_with, archive, studies):
    with node_with(objects=["seg", "sr", "pictures"]) as node:
        study = node.receive(studies[LATER])
        for action in (None, "reject", "undo"):
            if action:
                act(node, study, action)
            node.settle()
        act(node, study, "reject")
        node.work()
        act(node, study, "undo")  # before it could go out
        node.receive(studies[LATER])
        node.settle()
    reports = archive.reports()
    assert ["1 rejected" in archive.words(report) for report in reports] == [False, True, False]
    assert list(map(archive.predecessor_of, reports)) == [None, *(each.SOPInstanceUID for each in reports[:2])]
    assert len({one.SOPInstanceUID for one in archive.received}) == len(archive.received) == 6 + 5 + 6


def test_a_withdrawn_result_does_not_go_out(node_with, archive, studies):
    with node_with(hold_for_review=True) as node:
        study = node.receive(studies[LATER])
        node.work()
        act(node, study, "fully read")
        node.work()
        act(node, study, "fully read", is_read=False)
        node.send()  # before the node has looked
        node.settle()
        assert archive.received == [] and state(node, study) == "held"


def test_a_late_prior_in_two_parts_goes_back_to_the_reader(node_with, archive, studies):
    with node_with(hold_for_review=True, guideline="lung-rads") as node:
        later = node.receive(studies[LATER])
        node.work()
        act(node, later, "fully read")
        node.settle()
        for part in (studies[EARLIER][:40], studies[EARLIER][40:]):
            earlier = node.receive(part)
            node.settle()
        assert state(node, later) == "held" and len(archive.received) == 1
        act(node, earlier, "reject", 1)
        act(node, later, "fully read")
        node.settle()
        expected = ResultsFolder(node.settings.output).conclusion(later).read.comparison[0]
    assert len(archive.received) == 2 and expected in archive.words(archive.received[1])
    # The growing nodule has lost its earlier size to the rejection. The other three need both parts of the prior.
    assert expected.endswith("1 new, 1 not covered, 1 resolved, 1 stable.")


def test_what_was_held_stays_held_until_it_is_released(node_with, archive, studies, capsys):
    with node_with(hold_for_review=True) as node:
        node.receive(studies[LATER])
        node.settle()
    for releases_held in (False, True):
        with node_with(releases_held) as node:
            node.settle()
        assert len(archive.received) == releases_held
    assert capsys.readouterr().out.count("--release-held") == 1


def test_a_corrected_patient_id_corrects_the_row_and_the_result(node_with, archive, studies):
    corrected = copy.deepcopy(studies[LATER])
    for one in corrected:
        one.PatientID = "right"
    with node_with(identify=True) as node:
        for slices in (studies[LATER], corrected):
            node.receive(slices)
            node.settle()
        (row,) = TestClient(node_app(node)).get("/api/scans").json()
    wrong, right = archive.received
    assert row["patient"].startswith("right") and (wrong.PatientID, right.PatientID) == ("P-4711", "right")
    assert archive.predecessor_of(right) == wrong.SOPInstanceUID != right.SOPInstanceUID


def test_a_broken_transfer_waits_and_then_says_that_it_failed(node_with, archive, studies):
    with node_with() as node:
        study = node.receive(studies[LATER][:20], ends=False)
        node.settle()
        assert archive.received == [] and state(node, study) == "waiting"
    with node_with(broken_transfer_seconds=0) as node:
        node.settle()
        assert state(node, study) == "failed" and "could not be processed" in archive.words(archive.received[0])
        node.receive(studies[LATER][20:], ends=False)  # Whole lungs need no word from the sender.
        node.settle()
    assert len(archive.reports()) == 2 and "Nodules found: 3" in archive.words(archive.reports()[1])


def test_another_series_does_not_end_a_broken_one(node_with, archive, studies):
    scout = copy.deepcopy(studies[LATER][:2])
    for one in scout:
        one.SeriesInstanceUID, one.SOPInstanceUID = "2.25.78", generate_uid()
    with node_with() as node:
        study = node.receive(studies[LATER][:20], ends=False)
        node.receive(scout)
        node.settle()
        assert archive.received == [] and state(node, study) == "waiting"


def test_a_transfer_with_a_refused_image_has_not_ended(node_with, studies):
    with node_with() as node:
        listener = Listener(node.settings.model_copy(update={"dicom_port": 0}), node.inbox)
        sender = AE()
        sender.add_requested_context(studies[LATER][0].SOPClassUID, studies[LATER][0].file_meta.TransferSyntaxUID)
        association = sender.associate("127.0.0.1", listener.port)
        with mock.patch.object(node.inbox, "check_room", side_effect=[None, FullError("Full."), None, None]):
            statuses = [association.send_c_store(one).Status for one in studies[LATER][:4]]
        association.release()
        listener.stop()
        assert statuses == [0, 0xA700, 0, 0] and node.queue.studies()[0].transfer == "unfinished"


@pytest.mark.parametrize("fetched", [0, None], ids=["in vain", "whole"])
def test_a_prior_that_is_then_sent_gets_its_result(node_with, archive, studies, fetched):
    with node_with() as node:
        with node.queue.fetching(study_id(EARLIER, studies[EARLIER][0].PatientID)):
            node.receive(studies[EARLIER][:fetched])
        node.settle()
        assert archive.received == []
        node.receive(studies[EARLIER])
        node.settle()
    assert len(archive.reports(EARLIER)) == 1


def test_sending_a_failed_study_again_is_a_retry(node_with, archive, studies):
    with node_with() as node:
        study = node.receive(studies[LATER])
        with mock.patch.object(Detector, "__call__", side_effect=NoduleNetError("Out of memory.")):
            node.settle()
        assert state(node, study) == "failed"
        node.receive(studies[LATER])
        node.settle()
        assert state(node, study) == "done" and "Nodules found: 3" in archive.words(archive.reports()[-1])


def test_a_jobs_files_follow_the_reader(node_with, studies):
    counts = []
    with node_with() as node:
        study = node.receive(studies[LATER])
        for action in (None, "reject", "undo"):
            if action:
                act(node, study, action)
            node.settle()
            counts.append(
                len(TestClient(node_app(node)).get(f"/api/jobs/{study}/files/nodules.json").json()["nodules"])
            )
    assert counts == [3, 2, 3]


def test_quiet_while_the_node_was_down_does_not_end_a_study_that_comes_image_by_image(node_with, archive, studies):
    with node_with(settle=600) as node:
        for one in studies[LATER][:20]:
            node.receive([one])
    with node_with() as node:
        node.settle()
    assert archive.received == []


@pytest.mark.parametrize("count", [1, 5, 30])
def test_expiry_loses_neither_the_result_nor_the_review_nor_the_comparison(node_with, archive, studies, count):
    with node_with(keep_days=0, hold_for_review=True) as node:
        earlier = node.receive(studies[EARLIER])
        node.work()
        act(node, earlier, "grow", 0)
        act(node, earlier, "fully read")
        for _ in range(2):
            node.settle()
        assert not list((node.settings.state_folder / "images").iterdir())
        before = Findings.load(node.settings.output / "reviewed" / earlier)
        node.receive(studies[EARLIER][:count])
        node.settle()
        assert len(archive.received) == 1 and state(node, earlier) == "done"

        later = node.receive(studies[LATER])
        node.work()
        act(node, later, "fully read")
        node.settle()
    assert [each.volume_mm3 for each in Findings.load(node.settings.output / "reviewed" / earlier)] == [
        each.volume_mm3 for each in before
    ]
    assert len(archive.received) == 2 and "Compared with the study of 2024-01-01" in archive.words(archive.received[1])
    assert "1 resolved" in archive.words(archive.received[1])


def with_own_study_uids(slices):
    for one in slices:
        one.StudyInstanceUID = generate_uid()
    return slices


def with_own_uids(slices):
    for one in with_own_study_uids(slices):
        one.SeriesInstanceUID = generate_uid()
    return slices


def with_two_patient_ids(slices):
    for one in slices[len(slices) // 2 :]:
        one.PatientID = "CORRECTED"
    return slices


def with_a_series_of_the_same_instance_uids(slices):
    others = copy.deepcopy(slices[:12])
    for one in others:
        one.SeriesInstanceUID = "2.25.77"
    return slices + others


@pytest.mark.parametrize(
    "edit", [with_own_study_uids, with_own_uids, with_two_patient_ids, with_a_series_of_the_same_instance_uids]
)
def test_sloppy_uids_give_one_whole_scan(node_with, archive, studies, edit):
    with node_with() as node:
        study = node.receive(edit(copy.deepcopy(studies[LATER])))
        node.settle()
        findings = Findings.load(node.settings.output / study)
    assert len(archive.received) == 1 and (len(findings), findings.grid.shape[0]) == (3, len(studies[LATER]))
    assert any("id differs" in text for text in findings.warnings) == (edit is with_two_patient_ids)


@pytest.mark.filterwarnings("ignore:The value length")
def test_identity_goes_out_as_it_came(node_with, archive, crop):
    name, accession = "测试^病人".encode("gbk"), "ACC-2024-00000012345"
    with node_with(objects=["seg", "sr", "pictures", "presentation", "pdf", "rtstruct"]) as node:
        node.receive(slices_of(crop.scan, PatientName=name, AccessionNumber=accession))
        node.settle()
    assert len(archive.received) == 7
    for one in archive.received:
        assert name in encoded(one) and one.AccessionNumber == accession and "SpecificCharacterSet" not in one


def test_rules_choose_the_series(node_with, archive, crop):
    sharp = slices_of(replace(crop.scan, hu=crop.scan.hu + 1), ConvolutionKernel="B70f", SliceThickness=1)
    soft = slices_of(crop.scan, ConvolutionKernel="B30f", SliceThickness=2)
    rules = [
        {"max_thickness_mm": 0.5},
        {"match": {"ConvolutionKernel": "^b"}, "exclude": {"ConvolutionKernel": "[67]0"}},
    ]
    with node_with(series=rules) as node:
        chosen = node.receive(sharp + soft)
        unfit = node.receive(slices_of(crop.scan, StudyInstanceUID="2.25.5"))
        node.settle()
        assert Findings.load(node.settings.output / chosen).source["kernel"] == "B30f"
        assert state(node, unfit) == "skipped" and len(archive.received) == 1


class Hospital(RuleBasedStateMachine):
    def __init__(self, studies, detector):
        super().__init__()
        self.studies, self.detector, self.ids = studies, detector, {}
        self.archive, self.home = Archive().__enter__(), Path(tempfile.mkdtemp())

    @initialize(holds=st.booleans())
    def start(self, holds):
        given = {"send_to": [self.archive.address], "objects": ["sr"], "settle": 0, "min_free_mb": 0}
        self.settings = NodeSettings(output=self.home, hold_for_review=holds, guideline="lung-rads", **given)
        self.node = InlineNode(self.settings, self.detector)
        self.arrive(LATER, None)
        self.node.work()

    @rule(uid=st.sampled_from([EARLIER, LATER]), count=st.sampled_from([None, None, 30]))
    def arrive(self, uid, count):
        self.ids[uid] = self.node.receive(self.studies[uid][:count], ends=count is None)

    @rule(
        uid=st.sampled_from([EARLIER, LATER, LATER]),
        action=st.sampled_from(["reject", "accept", "undo", "fully read", "fully read"]),
        number=st.integers(0, 2),
        is_read=st.sampled_from([True, True, False]),
    )
    def decide(self, uid, action, number, is_read):
        with suppress(NoduleNetError, LookupError):  # It may have no result yet, or nothing to undo.
            act(self.node, self.ids[uid], action, number, is_read=is_read)

    @rule()
    def restart(self):
        self.node.stop()
        self.node = InlineNode(self.settings, self.detector)

    @rule(is_up=st.booleans())
    def switch_the_pacs(self, is_up):
        self.archive.__enter__() if is_up else self.archive.__exit__()

    @rule(works=st.booleans())
    def go_on(self, works):
        """Whatever goes out is true at that moment."""
        known = len(self.archive.received)
        self.node.settle() if works else self.node.send()
        for report in self.archive.received[known:]:
            assert self.is_true(report) and self.may_go_out(report.StudyInstanceUID)

    def conclusion(self, uid):
        return ResultsFolder(self.home).conclusion(self.ids[uid])

    def may_go_out(self, uid):
        is_signed = self.conclusion(uid).readable.sign_off is not None
        needs_review = self.node.queue.study(self.ids[uid]).needs_review or self.settings.hold_for_review
        return not self.conclusion(uid).is_outdated if is_signed else not needs_review

    def is_true(self, report):
        findings = self.conclusion(report.StudyInstanceUID).read
        words = self.archive.words(report)
        is_whole = findings.grid.shape[0] == len(self.studies[report.StudyInstanceUID])
        is_reviewed_alike = ("Reviewed by" in words) == bool(findings.review)
        return (
            is_whole
            and is_reviewed_alike
            and all(text in words for text in (headline(findings), *remarks_on_exam(findings)))
        )

    def teardown(self):
        try:
            self.switch_the_pacs(True)
            for uid in self.ids:
                self.arrive(uid, None)
            self.go_on(True)
            for uid in self.ids:
                reports = self.archive.reports(uid)
                assert (
                    list(map(self.archive.predecessor_of, reports)) == [None, *(r.SOPInstanceUID for r in reports)][:-1]
                )
                assert self.is_true(reports[-1]) if self.may_go_out(uid) else state(self.node, self.ids[uid]) == "held"
        finally:
            self.node.stop()
            self.archive.__exit__()
            shutil.rmtree(self.home)


def test_any_mix_of_arrivals_decisions_restarts_and_outages(studies, detector):
    chosen = settings(max_examples=int(os.environ.get("NODULENET_EXAMPLES", 8)), stateful_step_count=14)
    run_state_machine_as_test(lambda: Hospital(studies, detector), settings=chosen)
