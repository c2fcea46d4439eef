"""Peers that are silent, slow, old or wrong."""

import json
import socket
import sqlite3
import threading
import time
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pydicom
import pytest
from pynetdicom import AE
from starlette.testclient import TestClient
from support.dicom import slices_of
from support.nodes import encoded
from support.servers import free_port

from nodulenet import NoduleNetError, read_scan
from nodulenet.service.inbox import FullError
from nodulenet.service.listener import Listener
from nodulenet.service.routes import node_app
from nodulenet.service.sending import peer_at, send
from nodulenet.service.settings import NodeSettings, node_settings

INSTANCE = "2.25.42"


def listed(sequence, instance=INSTANCE, reason=None):
    item = {"00081155": {"vr": "UI", "Value": [instance]}} | (
        {"00081197": {"vr": "US", "Value": [reason]}} if reason else {}
    )
    return json.dumps({sequence: {"vr": "SQ", "Value": [item]}})


@contextmanager
def web_server(status, body):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.requests.append((self.path, self.headers.get("Authorization")))
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def file(tmp_path, crop):
    (tmp_path / "one.dcm").write_bytes(encoded(slices_of(crop.scan, SOPInstanceUID=INSTANCE)[0]))
    return tmp_path / "one.dcm"


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (200, listed("00081199"), "sent"),
        (202, listed("00081199"), "sent"),
        (200, "<html>Please sign in</html>", "pending"),
        (200, "{}", "pending"),
        (200, listed("00081199", "2.25.43"), "pending"),
        (202, listed("00081198", reason=0xC122), "refused"),
        (202, listed("00081198", reason=0xA700), "pending"),
        (202, listed("00081198", reason=0xB007), "refused"),
        (409, listed("00081198", reason=0x0110), "pending"),
        (409, listed("00081198", reason=0x0122), "refused"),
        (409, listed("00081199"), "sent"),
        (409, "", "refused"),
        (302, "", "pending"),
        (401, "", "pending"),
    ],
)
def test_delivered_means_that_the_reply_lists_the_instance(tmp_path, file, status, body, expected):
    with web_server(status, body) as server:
        (receipt,) = send([file], server.url, NodeSettings(output=tmp_path), lambda: True)
    assert receipt.state == expected


@pytest.mark.parametrize("source", ["file", "environment"])
def test_the_query_and_the_token_go_along_and_are_never_shown(node_with, crop, tmp_path, monkeypatch, capsys, source):
    (tmp_path / "token").write_text("s3cret\n")
    monkeypatch.setenv("NODULENET_SEND_TOKEN", "s3cret" if source == "environment" else "other")
    with web_server(409, "") as server:
        given = {"send_token_file": tmp_path / "token"} if source == "file" else {}
        with node_with(send_to=[f"{server.url}/web/?key=s3cret"], **given) as node:
            node.receive(slices_of(crop.scan))
            node.settle()
            client = TestClient(node_app(node))
            shown = client.get("/api/jobs").text + client.get("/api/scans").text
    assert server.requests == [("/web/studies?key=s3cret", "Bearer s3cret")]
    assert shown.count('"refused"') == 2 and "s3cret" not in shown + capsys.readouterr().out


def test_each_peer_gets_only_its_own_token(tmp_path, file, monkeypatch):
    monkeypatch.setenv("NODULENET_SEND_TOKEN", "first")
    (tmp_path / "token").write_text("second")
    with web_server(409, "") as first, web_server(409, "") as second, web_server(409, "") as third:
        servers = first, second, third
        written = {
            "output": "out",
            "send_to": [each.url for each in servers],
            "credentials": {second.url: {"token_file": "token"}},
        }
        (tmp_path / "node.yaml").write_text(json.dumps(written))
        for server in servers:
            list(send([file], server.url, node_settings(tmp_path / "node.yaml", {}), lambda: True))
    assert [each.requests[0][1] for each in servers] == ["Bearer first", "Bearer second", None]
    remote = {"output": tmp_path, "send_to": ["http://pacs.invalid/web"]}
    with pytest.raises(NoduleNetError, match="unencrypted"):
        node_settings(None, remote)
    assert node_settings(None, remote | {"credentials": {"http://pacs.invalid/web": {"allow_http": True}}})


def test_a_series_query_names_its_study_only_in_the_path(tmp_path):
    query = pydicom.Dataset()
    query.update({"QueryRetrieveLevel": "SERIES", "StudyInstanceUID": "2.25.1", "Modality": ""})
    with web_server(200, "[]") as server:
        assert peer_at(server.url, NodeSettings(output=tmp_path)).find(query) == []
    assert server.requests == [("/studies/2.25.1/series?includefield=Modality", None)]


def test_our_reply_to_stow_is_the_standards(node_with, crop):
    own, other = slices_of(crop.scan, StudyInstanceUID="2.25.1")[0], slices_of(crop.scan, StudyInstanceUID="2.25.2")[1]
    body = b"".join(b"--b\r\n\r\n" + part + b"\r\n" for part in (encoded(own), encoded(other), b"no DICOM")) + b"--b--"
    headers = {"content-type": 'multipart/related; type="application/dicom"; boundary=b'}
    with node_with() as node:
        answer = TestClient(node_app(node)).post("/dicom-web/studies/2.25.1", content=body, headers=headers)
    reply = pydicom.Dataset.from_json(answer.text)
    (stored,), (failed,), (unknown,) = reply.ReferencedSOPSequence, reply.FailedSOPSequence, reply.OtherFailuresSequence
    assert answer.status_code == 202 and "RetrieveURL" in reply and "RetrieveURL" in stored
    assert (stored.ReferencedSOPInstanceUID, failed.ReferencedSOPInstanceUID) == (
        own.SOPInstanceUID,
        other.SOPInstanceUID,
    )
    assert failed.ReferencedSOPClassUID == other.SOPClassUID and failed.FailureReason == unknown.FailureReason == 0xC000


def test_a_new_destination_gets_only_new_studies_unless_asked(node_with, archive, crop):
    old, held, new = (slices_of(crop.scan, StudyInstanceUID=f"2.25.{n}", PatientID=str(n)) for n in (1, 2, 3))
    with node_with(send_to=[f"GONE@127.0.0.1:{free_port()}"]) as node:
        node.receive(old)
        node.settle()
    with node_with(send_to=[], hold_for_review=True) as node:
        node.receive(held)
        node.settle()
    with node_with(releases_held=True) as node:
        node.receive(new)
        node.settle()
        assert "no longer a destination" in TestClient(node_app(node)).get("/api/scans").text
    assert [one.PatientID for one in archive.received] == ["3"]
    with node_with(sends_backlog=True) as node:
        node.settle()
        assert sorted(one.PatientID for one in archive.received) == ["1", "2", "3"] and not node.outbox.undelivered()


def test_the_worklist_has_one_status_and_names_who_waits(node_with, crop):
    with web_server(409, "") as server, node_with(send_to=[server.url], identify=True) as node:
        node.receive(slices_of(crop.scan, StudyInstanceUID="2.25.1"))
        node.settle()
        node.receive(
            slices_of(
                crop.scan,
                StudyInstanceUID="2.25.2",
                PatientID="7",
                PatientName="Müller^Anna",
                SpecificCharacterSet="ISO_IR 192",
            )
        )
        waiting, refused = TestClient(node_app(node)).get("/api/scans").json()
    assert (refused["status"], waiting["status"], waiting["patient"]) == ("refused", "waiting", "7 Müller Anna")


@pytest.mark.parametrize("address", ["MUTE@127.0.0.1:{}", "http://127.0.0.1:{}"])
def test_a_silent_destination_is_given_up(tmp_path, file, address):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        settings = NodeSettings(output=tmp_path, timeout_seconds=0.3)
        (receipt,) = send([file], address.format(silent.getsockname()[1]), settings, lambda: True)
    assert receipt.state == "pending"


@pytest.mark.slow
def test_pauses_grow_across_restarts_and_images_wait_for_them(node_with, archive, crop):
    archive.__exit__()
    with node_with() as node:
        study = node.receive(slices_of(crop.scan))
    pauses = []
    for _ in range(12):
        with node_with(keep_days=0) as node:
            node.settle()
            pauses.append(node.outbox.undelivered()[0].due - time.time())
    assert pauses == pytest.approx([1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 900, 900], abs=0.9)
    assert node.queue.study(study).has_images


def test_a_slice_that_comes_during_processing_voids_the_verdict(node_with, crop):
    slices = slices_of(crop.scan)
    with node_with() as node:
        node.receive(slices[:-1])
        taken = node.queue.take()
        verdict = node.worker.run(taken)
        node.receive(slices[-1:])
        assert not node.queue.finish(taken, verdict) and node.outbox.undelivered() == []


@contextmanager
def listening(node):
    node.listener = Listener(node.settings, node.inbox)
    try:
        yield node.listener.port
    finally:
        node.listener.stop()


@pytest.mark.slow
def test_silent_callers_stall_nobody_and_are_cut_off(node_with, crop):
    retired = slices_of(crop.scan, SOPClassUID="1.2.840.10008.5.1.4.1.1.5", Modality="NM")[0]
    sender = AE()
    sender.add_requested_context(retired.SOPClassUID, retired.file_meta.TransferSyntaxUID)
    with node_with(dicom_port=0, max_associations=1, timeout_seconds=2) as node:
        health = lambda: TestClient(node_app(node)).get("/health").status_code  # noqa: E731
        with listening(node) as port:
            silent = [socket.create_connection(("127.0.0.1", port), timeout=60) for _ in range(4)]
            for connection in silent[:2]:
                connection.sendall(b"\x01\x00\x00\x00\x01\x00half a request")
            association = sender.associate("127.0.0.1", port)
            assert sender.associate("127.0.0.1", port).is_rejected
            assert association.send_c_store(retired).Status == 0 and health() == 200
            for connection in silent:
                while connection.recv(100):
                    pass
        assert health() == 503


def test_what_unpacks_beyond_any_real_scan_is_refused(node_with, crop, tmp_path):
    (bomb,) = slices_of(crop.scan)[:1]
    bomb.set_pixel_data(np.zeros((6000, 6000), np.uint16), "MONOCHROME2", 16)
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr("bomb.dcm", encoded(bomb))
    with pytest.raises(NoduleNetError):
        read_scan(tmp_path / "bomb.zip")
    bomb.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
    (tmp_path / "bomb.dcm").write_bytes(encoded(bomb))
    with node_with() as node:
        for read in (lambda: node.receive([bomb]), lambda: read_scan(tmp_path / "bomb.dcm")):
            with pytest.raises(NoduleNetError, match="over 100 times its size"):
                read()


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_uids_never_become_paths_and_a_failed_write_is_not_acknowledged(node_with, tmp_path, crop, monkeypatch):
    slices = slices_of(crop.scan, StudyInstanceUID="../../../up")

    def full(handle):
        raise OSError(28, "No space left on device")

    with node_with() as node:
        node.receive(slices[:1], ends=False)
        monkeypatch.setattr("os.fsync", full)
        with pytest.raises(FullError, match="No space"):
            node.receive(slices[1:2])
    (stored,) = tmp_path.rglob("*.dcm")
    assert stored.parents[1] == tmp_path / "out/.service/images" and node.queue.studies()[0].version == 1
    assert sqlite3.connect(tmp_path / "out/.service/queue.sqlite").execute("PRAGMA journal_mode").fetchone() != ("wal",)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--host", "0.0.0.0"], "needs a list of callers"),
        (["--host", "0.0.0.0", "--allow", "PACS", "--no-token"], "needs a token"),
        (["--send-to", "http://node:secret@pacs.invalid/web"], "unencrypted"),
        (["--send-to", "pacs:104"], "neither AET@HOST:PORT"),
        (["--send-to", "PACS@127.0.0.1:99999"], "65535"),
        (["--priors-from", "http://127.0.0.1:99999/web"], "65535"),
        (["--dicom-port", "99999"], "65535"),
        (["--objects", "pdf"], "must include sr"),
    ],
)
def test_wrong_settings_are_refused_at_the_start(cli, tmp_path, arguments, reason):
    status, _, errors = cli("serve", "-o", tmp_path, *arguments)
    assert status == 2 and reason in errors
