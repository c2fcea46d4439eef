"""The node against real peers: DCMTK sends, and Orthanc is the PACS."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pydicom
import pytest
from scipy import ndimage
from support.dicom import STUDY, save, slices_of
from support.nodes import encoded
from support.scans import write_scan
from support.servers import children, dcmtk, eventually, free_port, orthanc, started

from nodulenet.core.phantom import make_followup, make_phantom

pytestmark = pytest.mark.slow
SEG_CLASS = pydicom.uid.SegmentationStorage
WHOLE_RESULT = {"SEG": 1, "SR": 1, "OT": 3}  # a picture of the summary, and of each of two nodules


@pytest.fixture
def serve(tmp_path):
    @contextmanager
    def start(*arguments, **settings):
        (tmp_path / "node.yaml").write_text(json.dumps({"output": "out", "dicom_port": 0, "settle": 1, **settings}))
        with started(tmp_path / "log", "serve", "--config", tmp_path / "node.yaml", *arguments) as node:
            yield node

    return start


@pytest.fixture
def pacs(tmp_path):
    with orthanc(tmp_path / "pacs") as running:
        yield running


@pytest.fixture
def study(tmp_path, chest):
    return save(slices_of(chest.scan, StudyDate="20240101"), tmp_path / "ct")


def kinds(instances):
    return Counter(one.Modality for one in instances)


def reports(pacs):
    """The words of each SR."""
    texts = (one.iterall() for one in pacs.instances() if one.Modality == "SR")
    return [" ".join(element.value for element in elements if element.keyword == "TextValue") for elements in texts]


def assert_valid(instances, folder):
    for one in instances:
        one.save_as(folder / "checked.dcm")
        said = subprocess.run(["dciodvfy", folder / "checked.dcm"], capture_output=True, text=True).stderr
        assert [line for line in said.splitlines() if line.startswith("Error")] == []


def test_a_study_from_the_pacs_comes_back_into_it_once(serve, tmp_path, study, chest):
    port = free_port()
    with (
        orthanc(tmp_path / "pacs", DicomModalities={"node": ["NODULENET", "127.0.0.1", port]}) as pacs,
        serve("--send-to", pacs.address, "--dicom-port", port) as node,
    ):
        assert node.http.get("/health").status_code == 200
        assert dcmtk("echoscu", "-aec", "NODULENET", "127.0.0.1", port).returncode == 0
        (id,) = {
            pacs.http.post("/instances", content=file.read_bytes()).json()["ParentStudy"] for file in study.iterdir()
        }
        pacs.http.post("/modalities/node/store", content=id).raise_for_status()
        node.jobs(1)
        ours = [one for one in pacs.instances() if one.Modality != "CT"]
        assert kinds(ours) == WHOLE_RESULT and pacs.http.get("/studies").json() == [id]
        assert_valid(ours, tmp_path)
        (report,) = (one for one in ours if one.Modality == "SR")
        points = [element.value for element in report.iterall() if element.keyword == "GraphicData" and element.VM == 3]
        np.testing.assert_allclose(sorted(points), sorted(chest.centers_mm.tolist()), atol=1)

        # Again, now with our own results in it, and in another transfer syntax.
        pacs.http.post("/modalities/node/store", content=id).raise_for_status()
        assert node.store(study, "-xi").returncode == 0
        node.jobs(1)
        assert kinds(one for one in pacs.instances() if one.Modality != "CT") == WHOLE_RESULT
        assert 'nodulenet_studies{state="done"} 1.0' in node.http.get("/metrics").text
        node.process.terminate()
        assert node.process.wait() == 0 and node.steps()[-1]["step"] == "stopped"
    log = node.log.read_text()
    assert not any(text in log for text in ("Phantom", "P-4711", STUDY)) and len(log.splitlines()) == len(node.steps())


def test_late_slices_give_a_result_that_replaces_the_first(serve, pacs, tmp_path, study):
    (tmp_path / "late").mkdir()
    for file in sorted(study.iterdir())[-15:]:
        dcmtk("dcmcjpeg", file, tmp_path / "late" / file.name)
        file.unlink()
    with serve("--send-to", pacs.dicomweb) as node:
        node.store(study)
        node.jobs(1)
        assert node.store(tmp_path / "late", "-xs").returncode == 0
        node.jobs(1)
    assert sorted("replaces an earlier" in text for text in reports(pacs)) == [False, True]


def test_nothing_found_failed_and_skipped_never_look_alike(serve, pacs, tmp_path, chest):
    clear = make_phantom(3, (), (110, 130, 190), (2.0, 0.9, 1.1)).scan
    no_lungs = type(clear)(
        np.where([ndimage.binary_fill_holes(plane > -300) for plane in clear.hu], 20, clear.hu).astype(np.int16),
        clear.grid,
        "belly",
    )
    studies = {
        "clear": slices_of(clear),
        "windowed": slices_of(chest.scan, RescaleSlope=0.1, RescaleIntercept=0),
        "mr": slices_of(chest.scan, Modality="MR", SOPClassUID=pydicom.uid.MRImageStorage),
        "belly": slices_of(no_lungs),
    }
    with serve("--send-to", pacs.address) as node:
        for number, (name, slices) in enumerate(studies.items()):
            for one in slices:
                one.StudyInstanceUID = f"2.25.{number + 1}"
            assert node.store(save(slices, tmp_path / name)).returncode == 0
        jobs = node.jobs(4, "done", "failed", "skipped")
        eventually(lambda: kinds(pacs.instances()) == {"SR": 2, "OT": 2})
        rows = node.http.get("/api/scans").json()
    assert [job["state"] for job in jobs] == ["skipped", "skipped", "failed", "done"]
    assert "no lungs" in jobs[0]["message"] and "no CT" in jobs[1]["message"] and rows[2]["retry"]
    said = sorted(("No nodule was found" in text, "could not be processed" in text) for text in reports(pacs))
    assert said == [(False, True), (True, False)]
    assert_valid(pacs.instances(), tmp_path)


def test_only_the_same_patients_earlier_study_is_compared(serve, pacs, tmp_path):
    earlier, later, _ = make_followup(0, (130.0, 150.0, 220.0))
    # The prior comes last, as from a PACS that fetches it only then.
    visits = [(later, "20240720", "19600101"), (later, "20240719", "19500101"), (earlier, "20240101", "19500101")]
    with serve("--send-to", pacs.address, "--guideline", "lung-rads") as node:
        for count, (scan, day, born) in enumerate(visits, 1):
            tags = {"StudyDate": day, "StudyInstanceUID": f"2.25.{day}", "PatientBirthDate": born}
            node.store(save(slices_of(scan, **tags), tmp_path / day))
            jobs = node.jobs(count)
        eventually(lambda: any("The earlier study of 2024-01-01 was not compared" in text for text in reports(pacs)))
        jobs = node.jobs(3)
        assert ["followup.html" in job["files"] for job in jobs] == [False, True, False]
        assert node.http.get(f"/api/scans/{jobs[1]['id']}").json()["prior"]["id"] == jobs[0]["id"]
    (compared,) = [text for text in reports(pacs) if "Compared with the study of 2024-01-01" in text]
    assert "1 growing" in compared and "1 new" in compared and "Lung-RADS v2022: 4B" in compared


def test_kills_lose_nothing_and_a_pacs_that_was_down_gets_one_copy(serve, tmp_path, study):
    to_pacs = ("--send-to", f"ORTHANC@127.0.0.1:{free_port()}")
    with serve(*to_pacs, settle=5) as node:
        assert node.store(study).returncode == 0
    for step, pause in (("processing", 0), ("processing", 0.8), ("pending", 0)):
        with serve(*to_pacs) as node:
            eventually(lambda: {step, "pending"} & {each["step"] for each in node.steps()})  # noqa: B023
            time.sleep(pause)
            workers = children(node.process)
        eventually(lambda: not any(Path(f"/proc/{pid}/exe").exists() for pid in workers))  # noqa: B023
    # It has moved too, which makes it a new destination.
    with orthanc(tmp_path / "pacs") as pacs, serve("--send-to", pacs.address, "--send-backlog") as node:
        node.jobs(1)
        assert kinds(pacs.instances()) == WHOLE_RESULT


def test_a_destination_that_refuses_one_kind_gets_the_others(serve, tmp_path, study):
    from pynetdicom import AE, StoragePresentationContexts, evt

    received, picky = [], AE("PICKY")
    picky.supported_contexts = [each for each in StoragePresentationContexts if each.abstract_syntax != SEG_CLASS]
    picky.add_supported_context(pydicom.uid.Comprehensive3DSRStorage)
    handlers = [(evt.EVT_C_STORE, lambda event: received.append(event.dataset) or 0)]
    server = picky.start_server(("127.0.0.1", 0), False, evt_handlers=handlers)
    with serve("--send-to", f"PICKY@127.0.0.1:{server.server_address[1]}") as node:
        node.store(study)
        (job,) = node.jobs(1, "refused")
    picky.shutdown()
    assert kinds(received) == {"SR": 1, "OT": 3} and "takes no Segmentation" in job["undelivered"][0]


def test_a_destination_that_hangs_up_on_one_kind_gets_the_others(serve, study):
    from pynetdicom import AE, AllStoragePresentationContexts, evt

    def on_store(event):
        event.assoc.abort() if event.dataset.Modality == "SEG" else received.append(event.dataset)
        return 0

    received, rude = [], AE("RUDE")
    rude.supported_contexts = AllStoragePresentationContexts
    server = rude.start_server(("127.0.0.1", 0), False, evt_handlers=[(evt.EVT_C_STORE, on_store)])
    with serve("--send-to", f"RUDE@127.0.0.1:{server.server_address[1]}") as node:
        node.store(study)
        eventually(lambda: kinds(received) == {"SR": 1, "OT": 3})
        node.jobs(1, "sending")
    rude.shutdown()


def test_a_correction_follows_a_result_that_was_held_and_a_late_object_changes_nothing(serve, pacs, study, crop):
    from pynetdicom import AE

    with serve("--send-to", pacs.address, "--hold-for-review") as node:
        node.store(study)
        scan = "/api/scans/" + node.jobs(1, "held")[0]["id"]
        decision = {"action": "fully read", "reference": "of other images"}
        assert "Reload" in node.http.post(f"{scan}/decisions", json=decision).text
        first = node.http.post(f"{scan}/decisions", json={"action": "fully read"}).json()["items"][0]
        node.jobs(1)
        node.http.post(f"{scan}/decisions", json={"action": "reject", "id": first["id"]})
        node.jobs(1, "held")
        node.http.post(f"{scan}/decisions", json={"action": "fully read"})
        node.jobs(1)

        private = slices_of(crop.scan, SOPClassUID="1.3.12.2.1107.5.9.1", Modality="OT")[0]
        sender = AE()
        sender.add_requested_context(private.SOPClassUID, private.file_meta.TransferSyntaxUID)
        association = sender.associate("127.0.0.1", node.dicom_port)
        assert association.send_c_store(private).Status == 0
        association.release()
        assert "seg.dcm" in node.jobs(1)[0]["files"]
    assert sorted("1 rejected" in text for text in reports(pacs)) == [False, True]


def test_a_separate_review_reaches_the_pacs_in_every_kind_of_object(serve, pacs, study, tmp_path):
    every_kind = "seg,sr,pictures,presentation,pdf,rtstruct"
    with serve("--send-to", pacs.address, "--hold-for-review", "--objects", every_kind) as node:
        node.store(study)
        scan = "/api/scans/" + node.jobs(1, "held")[0]["id"]
        with started(tmp_path / "review.log", "review", tmp_path / "out") as review:
            first = review.http.get(scan).json()["items"][0]
            for decision in ({"action": "grow", "id": first["id"]}, {"action": "fully read"}):
                review.http.post(f"{scan}/decisions", json=decision).raise_for_status()
        node.jobs(1)
    instances = pacs.instances()
    assert kinds(instances) == WHOLE_RESULT | {"PR": 1, "DOC": 1, "RTSTRUCT": 1}
    (segmentation,) = (one for one in instances if one.Modality == "SEG")
    assert [each.SegmentAlgorithmType for each in segmentation.SegmentSequence] == ["SEMIAUTOMATIC", "AUTOMATIC"]
    assert_valid(instances, tmp_path)


@pytest.mark.parametrize("protocol", ["address", "dicomweb"])
def test_the_first_study_after_installation_has_its_comparison(serve, tmp_path, protocol):
    earlier, later, _ = make_followup(0, (130.0, 150.0, 220.0))
    archived = [
        slices_of(earlier, StudyDate="20240101", StudyInstanceUID="2.25.1"),
        slices_of(earlier, StudyDate="20240301", StudyInstanceUID="2.25.2", StudyDescription="CT head")[:3],
        slices_of(earlier, StudyDate="20240301", StudyInstanceUID="2.25.3", PatientID="P-47110")[:3],
    ]
    port = free_port()
    with orthanc(tmp_path / "pacs", DicomModalities={"node": ["NODULENET", "127.0.0.1", port]}) as pacs:
        for one in (one for slices in archived for one in slices):
            pacs.http.post("/instances", content=encoded(one)).raise_for_status()
        with serve("--send-to", pacs.address, "--priors-from", getattr(pacs, protocol), "--dicom-port", port) as node:
            node.store(save(slices_of(later, StudyDate="20240719"), tmp_path / "later"))
            node.jobs(2)
        (report,) = reports(pacs)
    assert "Compared with the study of 2024-01-01: 1 growing" in report


def test_a_pacs_may_send_by_stow(serve, tmp_path, study):
    with (
        serve() as node,
        orthanc(
            tmp_path / "pacs",
            DicomWeb={
                "Servers": {
                    "node": {"Url": f"{node.url}/dicom-web/", "HttpHeaders": {"Authorization": f"Bearer {node.token}"}}
                }
            },
        ) as pacs,
    ):
        (id,) = {
            pacs.http.post("/instances", content=each.read_bytes()).json()["ParentStudy"] for each in study.iterdir()
        }
        pacs.http.post("/dicom-web/servers/node/stow", json={"Resources": [id]}).raise_for_status()
        assert node.jobs(1)[0]["message"] == "Nodules: 2."
        parts = {"content-type": 'multipart/related; type="application/dicom"; boundary=b'}
        for body, status in ((b"--b\r\n\r\nno DICOM\r\n--b--\r\n", 409), (b"--b\r\n\r\ncut sho", 400)):
            assert node.http.post("/dicom-web/studies", content=body, headers=parts).status_code == status


def test_a_kill_in_mid_transfer_sends_nothing_for_the_slices_so_far(serve, pacs, study):
    from pynetdicom import AE

    slices = [pydicom.dcmread(file) for file in sorted(study.iterdir())]
    sender = AE()
    sender.add_requested_context(slices[0].SOPClassUID, slices[0].file_meta.TransferSyntaxUID)
    with serve("--send-to", pacs.address) as node:
        association = sender.associate("127.0.0.1", node.dicom_port)
        assert {association.send_c_store(one).Status for one in slices[:20]} == {0}
    with serve("--send-to", pacs.address) as node:
        eventually(lambda: "broke off" in node.jobs(1, "waiting", "processing")[0]["message"])
        node.store(study)
        node.jobs(1)
    (report,) = reports(pacs)
    assert "Nodules found: 2" in report


def test_a_held_result_goes_out_as_reviewed_and_only_then_are_its_images_deleted(serve, pacs, study, tmp_path):
    with serve("--send-to", pacs.address, "--hold-for-review", "--keep-days", "0") as node:
        node.store(study)
        scan = "/api/scans/" + node.jobs(1, "held")[0]["id"]
        first = node.http.get(scan).json()["items"][0]
        node.http.post(f"{scan}/decisions", json={"action": "reject", "id": first["id"]}).raise_for_status()
        time.sleep(2.5)
        assert pacs.instances() == [] and node.http.get(f"{scan}/plane?axis=0&index=0").status_code == 200
        node.http.post(f"{scan}/decisions", json={"action": "fully read"}).raise_for_status()
        node.jobs(1)
        eventually(lambda: not list((tmp_path / "out/.service/images").iterdir()))
    assert kinds(pacs.instances()) == {"SEG": 1, "SR": 1, "OT": 2} and "1 rejected" in reports(pacs)[0]


def test_uploads(serve, tmp_path, study, chest):
    archive = Path(shutil.make_archive(tmp_path / "study", "zip", study)).read_bytes()
    with serve(max_upload_mb=4) as node:
        for name, content in (
            ("a.zip", archive),
            ("../b.nii.gz", write_scan(tmp_path / "b.nii.gz", chest.scan).read_bytes()),
        ):
            answer = node.http.post("/api/jobs", params={"filename": name}, content=content)
            assert answer.status_code == 202
        for job in node.jobs(2):
            assert len(node.http.get(f"/api/jobs/{job['id']}/files/nodules.json").json()["nodules"]) == 2
        assert node.http.post("/api/jobs", content=bytes(4_000_001)).status_code == 413
        assert node.http.post("/api/jobs?filename=x.exe", content=b"x").status_code == 400
        node.http.post("/api/jobs", content=b"no zip")
        assert node.jobs(3, "done", "failed")[0]["state"] == "failed"
        assert "/api/jobs/{id}" in node.http.get("/openapi.json").json()["paths"]


def test_a_study_that_ends_its_worker_fails_alone_and_can_be_retried(serve, pacs, study):
    with serve("--send-to", pacs.address, max_tries=1) as node:
        node.store(study)
        eventually(lambda: node.steps()[-1]["step"] == "processing")
        for pid in children(node.process):
            os.kill(pid, signal.SIGKILL)
        (job,) = node.jobs(1, "failed")
        assert "given up" in job["message"] and "could not be processed" in eventually(lambda: reports(pacs))[0]
        node.http.post(f"/api/jobs/{job['id']}/retry")
        node.jobs(1)
    assert any("replaces an earlier" in text and "Nodules found: 2" in text for text in reports(pacs))


def test_limits_and_callers(serve, study, crop, tmp_path):
    with serve("--allow", "CT1@127.0.0.1", max_queued=1, settle=600) as node:
        assert "Calling AE Title Not Recognized" in node.store(study).stderr
        assert node.store(study, "-aet", "CT1").returncode == 0
        other = save(slices_of(crop.scan, StudyInstanceUID="2.25.7"), tmp_path / "other")
        assert "OutOfResources" in node.store(other, "-aet", "CT1", "-v").stderr
    with serve(min_free_mb=1e12) as node:
        assert "OutOfResources" in node.store(study, "-v").stderr
        assert node.http.get("/health").status_code == node.http.post("/api/jobs", content=b"x").status_code == 503


def test_tls_on_both_ports(serve, tmp_path):
    import ssl

    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=node -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    with serve("--tls-cert", cert, "--tls-key", key) as node:
        silent = [socket.create_connection(("127.0.0.1", node.dicom_port)) for _ in range(12)]
        silent[0].sendall(b"\x16\x03")  # half a greeting
        trusted = ssl.create_default_context(cafile=cert)
        assert httpx.get(f"{node.url}/health", verify=trusted, trust_env=False).status_code == 200
        assert dcmtk("echoscu", "+tla", "+cf", cert, "127.0.0.1", node.dicom_port).returncode == 0
        assert dcmtk("echoscu", "127.0.0.1", node.dicom_port).returncode != 0
