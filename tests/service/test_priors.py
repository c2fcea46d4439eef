"""Priors from an archive that answers C-FIND and C-MOVE, and does not always do so well."""

import copy
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from pydicom import Dataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian
from pynetdicom import AE, build_context, evt
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelFind as Find
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelMove as Move
from support.dicom import slices_of

from nodulenet.core.phantom import make_followup
from nodulenet.core.scan import Grid, Scan
from nodulenet.service.dimse import DicomPeer
from nodulenet.service.listener import Listener
from nodulenet.service.peers import UnansweredError

pytestmark = pytest.mark.slow
COMPARED = "Compared with the study of 2024-01-01"


@pytest.fixture(scope="module")
def scans():
    coarse = [(scan.hu[:, ::2, ::2], scan.grid) for scan in make_followup(0, (130.0, 150.0, 220.0))[:2]]
    return [Scan(hu, Grid(hu.shape, grid.origin, grid.steps * [[1], [2], [2]])) for hu, grid in coarse]


def study(scan, day, **tags):
    return slices_of(scan, StudyDate=day, StudyInstanceUID=f"2.25.{day}", **tags)


def damaged(slices):
    for one in slices:
        one.PixelData = one.PixelData[:100]
    return slices


@contextmanager
def node_and_pacs(node_with, studies, **settings):
    by_uid = {slices[0].StudyInstanceUID: slices for slices in studies}

    def find(event):
        for uid, slices in by_uid.items():
            if event.identifier.StudyInstanceUID in ("", uid):
                answer = Dataset()
                answer.update({each.keyword: slices[0].get(each.keyword, each.value) for each in event.identifier})
                yield 0xFF00, answer

    def move(event):
        slices = by_uid[event.identifier.StudyInstanceUID]
        yield "127.0.0.1", listener.port, {"contexts": [build_context(CTImageStorage, ExplicitVRLittleEndian)]}
        yield len(slices)
        yield from ((0xFF00, one) for one in slices)

    ae = AE("PACS")
    ae.supported_contexts = [build_context(Find), build_context(Move)]
    server = ae.start_server(("127.0.0.1", 0), False, evt_handlers=[(evt.EVT_C_FIND, find), (evt.EVT_C_MOVE, move)])
    with node_with(priors_from=f"PACS@127.0.0.1:{server.server_address[1]}", dicom_port=0, **settings) as node:
        listener = Listener(node.settings, node.inbox)
        try:
            yield node
        finally:
            listener.stop()
            server.shutdown()


def last_report(node, archive, slices):
    node.receive(slices)
    node.fetch_priors()
    node.settle()
    assert {one.StudyInstanceUID for one in archive.received} == {slices[0].StudyInstanceUID}
    return archive.words(archive.reports()[-1])


def test_only_chests_count_and_every_other_prior_is_accounted_for(node_with, archive, scans):
    earlier, later = scans
    limb = replace(
        earlier,
        hu=np.full_like(earlier.hu[:6], 40),
        grid=Grid((6, *earlier.hu.shape[1:]), earlier.grid.origin, earlier.grid.steps * 2),
    )
    partly_sent = study(earlier, "20240401")[:3]
    partly_sent[1] = copy.deepcopy(partly_sent[1])
    partly_sent[1].SOPClassUID = "1.2.840.10008.5.1.4.1.1.4"  # It has no context, so C-MOVE ends with B000.
    studies = [
        study(limb, "20240601", StudyDescription="CT LEFT")[:1],
        damaged(study(earlier, "20240501")[:8]),
        partly_sent,
        study(earlier, "20240301", PatientBirthDate="19600101")[:3],
        study(earlier, "20240101", IssuerOfPatientID="DCM4CHEE.null.null", PatientBirthDate=""),
        study(earlier, "20230101")[:3],
    ]
    with node_and_pacs(node_with, studies, max_priors=1) as node:
        words = last_report(node, archive, study(later, "20240719", PatientBirthDate="19500101"))
        for failed in node.queue.studies("failed"):
            node.queue.retry(failed.id)
        node.settle()
    assert COMPARED in words and "2024-06-01" not in words and len(archive.received) == 1
    assert "2024-05-01 was not compared: it could not be processed" in words
    assert "2024-04-01 could not be fetched whole" in words
    assert "2024-03-01 was not compared: it has the same patient id" in words
    assert "2023-01-01 was not compared: only the latest" in words


def test_a_move_that_outlasts_its_time_and_the_node_still_brings_a_prior(node_with, archive, scans):
    earlier, later = study(scans[0], "20240101"), study(scans[1], "20240719")
    with (
        node_and_pacs(node_with, [earlier]) as node,
        mock.patch.object(DicomPeer, "fetch", side_effect=UnansweredError("no answer")),
    ):
        assert "2024-01-01 could not be fetched whole (no answer)" in last_report(node, archive, later)
    with node_with() as node:
        node.receive(earlier)
        node.settle()
    assert not archive.reports("2.25.20240101") and COMPARED in archive.words(archive.reports()[-1])


def test_a_study_that_fits_two_patients_joins_neither_and_says_so(node_with, archive, scans):
    with node_with() as node:
        for day, born in (("20230101", "19500101"), ("20240101", "19600101"), ("20240719", "")):
            node.receive(study(scans[0], day, PatientBirthDate=born))
            node.settle()
        words = archive.words(archive.reports()[-1])
        assert "Compared with" not in words and words.count("birth dates or the issuers") == 2
        node.receive(damaged(study(scans[0], "20220101")[:8]))
        node.settle()
    assert "2022-01-01 was not compared" in archive.words(archive.reports("2.25.20240719")[-1])
