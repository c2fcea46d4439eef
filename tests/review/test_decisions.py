import json
import shutil
from contextlib import contextmanager
from dataclasses import replace

import nibabel
import numpy as np
import pydicom
import pytest
from pydicom.uid import generate_uid
from scipy import ndimage
from starlette.datastructures import URL
from starlette.testclient import TestClient
from support.browser import HOSTILE
from support.dicom import save, slices_of
from support.results import table

from nodulenet import Findings
from nodulenet.model.model_file import load_model
from nodulenet.review.decisions import Review
from nodulenet.review.web.app import review_app
from nodulenet.review.web.guard import Guard
from nodulenet.review.web.review_service import ReviewService

TOKEN = "sixteen+or/more;letters="


@contextmanager
def reviewing(folder, token=None):
    """On leaving, the reviewed outputs are written."""
    review_service = ReviewService(folder, "reader")
    yield TestClient(Guard(review_app(review_service), token), base_url="http://localhost")
    review_service.close()


def by_size(about):
    return sorted(about["items"], key=lambda item: -item["diameter_mm"])


def decide(client, action, scan="ct", **content):
    answer = client.post(f"/api/scans/{scan}/decisions", json={"action": action, **content})
    assert answer.status_code == 200, answer.text
    return answer.json()


def test_every_output_follows_the_decisions_and_the_models_stay(results):
    before = {path: path.read_bytes() for path in (*results.glob("ct/[mn]*"), results / "predictions.csv")}
    with reviewing(results) as client:
        large, small = by_size(client.get("/api/scans/ct").json())
        decide(client, "reject", id=large["id"], who="second reader")
        decide(client, "accept", id=small["id"])
        decide(client, "type", id=small["id"], text="non-solid")
        decide(client, "comment", id=small["id"], text=HOSTILE)
        decide(client, "fully read")
        (row,) = client.get("/api/scans").json()
    assert (row["review"], row["nodules"], row["category"]) == ("fully read", 1, "2")
    assert all(path.read_bytes() == content for path, content in before.items())

    (row,) = table(results / "reviewed/predictions.csv")
    assert (row["id"], row["type"]) == (small["id"], "non-solid") and "Reviewed by reader" in row["review"]
    folder = results / "reviewed/ct"
    assert set(np.unique(Findings.load(folder).instance_mask())) == {0, small["label"]}
    assert len(pydicom.dcmread(folder / "seg.dcm").SegmentSequence) == 1
    assert b"Reviewed by second reader and reader" in (folder / "sr.dcm").read_bytes()
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "Reviewed by" in page and HOSTILE not in page


def test_outlines_are_added_resized_and_undone(results, chest):
    findings = Findings.load(results / "ct")
    findings.with_nodules(each for each in findings if each.diameter_mm > 12).save(results / "ct")
    with reviewing(results) as client:
        for point, reason in (((0, 0, 900), "outside the scan"), (chest.centers_mm[0].tolist(), "That is finding")):
            assert reason in client.post("/api/scans/ct/decisions", json={"action": "add", "point": point}).text
        added = by_size(decide(client, "add", point=(chest.centers_mm[1] + 1).tolist()))[1]
        assert added["verdict"] == "added" and added["diameter_mm"] == pytest.approx(9, abs=0.7)
        grown = decide(client, "grow", id=added["id"])
        assert by_size(grown)[1]["diameter_mm"] - added["diameter_mm"] == pytest.approx(0.5, abs=0.02)
        shrunk = decide(client, "shrink", id=added["id"])
        stale = {"action": "undo", "target": grown["last"]["number"]}  # as a second tab would ask
        assert "newer decision" in client.post("/api/scans/ct/decisions", json=stale).text
        decide(client, "undo", target=shrunk["last"]["number"])
        assert by_size(decide(client, **stale))[1]["mask"] == added["mask"]


def test_a_reader_has_the_last_word_on_a_place_and_on_calcium(results, chest):
    lung = np.argwhere(ndimage.maximum_filter(chest.scan.hu, 9) < -700)
    places = chest.scan.grid.to_world(lung + 0.5)
    point = places[np.linalg.norm(places - chest.centers_mm[1], axis=1).argmin()]
    empty = {"action": "add", "point": point.tolist()}
    with reviewing(results) as client:
        large, _ = by_size(client.get("/api/scans/ct").json())
        asked = client.post("/api/scans/ct/decisions", json=empty)
        assert asked.status_code == 409 and "A ball of 5 mm" in asked.json()["detail"]
        ball = by_size(decide(client, **empty, is_sure=True, request="r"))[-1]
        assert (ball["mean_diameter_mm"], ball["volume_mm3"], ball["category"]) == (5, 65, "2") and ball["lung"]
        assert ball["center_mm"] == pytest.approx(empty["point"], abs=0.01)
        decide(client, "calcification", id=large["id"], text="popcorn")
        assert by_size(decide(client, "grow", id=large["id"]))[0]["category"] == "1"
        assert by_size(decide(client, "comment", id="r", text="faint"))[-1]["comment"] == "faint"


def test_a_change_after_the_sign_off_needs_another(results):
    with reviewing(results) as client:
        large, _ = by_size(decide(client, "fully read"))
        assert decide(client, "comment", id=large["id"], text="a remark")["progress"] == "fully read"
        assert decide(client, "reject", id=large["id"])["progress"] == "begun"
        assert client.get("/api/scans").json()[0]["review"] == "changed since it was read"
        assert decide(client, "undo")["progress"] == "fully read"


def test_readers_undo_only_their_own_and_never_write_over_what_they_have_not_seen(results):
    first, second = {"session": "one", "who": "Ada"}, {"session": "two", "who": "Ben"}
    with reviewing(results) as client:
        large, small = by_size(client.get("/api/scans/ct").json())

        def refusal(action, **content):
            return client.post("/api/scans/ct/decisions", json={"action": action, **content})

        for _ in range(2):  # as a page does that got no answer
            decide(client, "comment", id=large["id"], text="mine", seen=0, request="r1", **first)
        assert refusal("comment", id=large["id"], text="no, mine", seen=0, **second).status_code == 409
        assert (
            refusal("fully read", seen=0, **second).status_code == refusal("fully read", basis="old").status_code == 409
        )
        assert "no decision" in refusal("undo", **second).text
        decide(client, "reject", id=small["id"], seen=0, **second)
        for action, comment in (("undo", ""), ("redo", "mine")):
            about = decide(client, action, **first)
            assert [(item["comment"], item["verdict"]) for item in by_size(about)] == [
                (comment, "undecided"),
                ("", "rejected"),
            ]
        decide(client, "accept", id=large["id"], seen=about["events"], **second)
        assert "Ben has changed" in refusal("undo", **first).text and about["events"] == 4


@pytest.mark.parametrize(("given", "kept"), [("Ada\nByron", "Ada Byron"), ("A\ud800da\x00", "Ada"), (" ", "reader")])
def test_a_name_is_cleaned(results, given, kept):
    with reviewing(results) as client:
        content = json.dumps({"action": "fully read", "who": given})
        answer = client.post("/api/scans/ct/decisions", content=content, headers={"content-type": "application/json"})
        assert answer.json()["last"]["who"] == kept
        wrong = client.post("/api/scans/ct/decisions", content=content.replace("who", "axis"), headers=answer.headers)
        assert wrong.status_code == 422
    assert Findings.load(results / "reviewed/ct").review.startswith(f"Reviewed by {kept}:")


def test_a_stroke_reaches_the_segmentation_and_the_training_set(results, tmp_path, cli):
    with reviewing(results) as client:
        large, small = by_size(client.get("/api/scans/ct").json())
        x, y, z = large["center_mm"]
        edited = by_size(decide(client, "paint", id=large["id"], points=[(x, y, z), (x + 15, y, z)], diameter_mm=6))[0]
        decide(client, "accept", id=large["id"])
        decide(client, "reject", id=small["id"])
    assert edited["long_axis_mm"] == pytest.approx(7 + 15 + 3, abs=1.5) and edited["category"] == "4B"
    assert cli("dataset", results, "-o", tmp_path / "set")[0] == 0
    voxels = Findings.load(results / "reviewed/ct")[0].mask.sum()
    segmentation = pydicom.dcmread(results / "reviewed/ct/seg.dcm")
    assert (
        segmentation.pixel_array.sum()
        == voxels
        == np.count_nonzero(nibabel.load(tmp_path / "set/masks/ct.nii.gz").dataobj)
    )
    assert segmentation.SegmentSequence[0].SegmentAlgorithmType == "SEMIAUTOMATIC"


def test_decisions_outlive_another_models_result(results, predicted, cli):
    with reviewing(results) as client:
        large, small = by_size(client.get("/api/scans/ct").json())
        decide(client, "reject", id=large["id"])
        decide(client, "accept", id=small["id"])
    assert cli("predict", predicted / "ct", "-o", results, "--threshold", "1")[0] == 0
    assert [item.verdict for item in Review.load(results / "ct").items] == ["rejected", "accepted"]
    findings = Findings.load(predicted / "out/ct")
    moved = [replace(each, id="", center_mm=tuple(np.add(each.center_mm, 1))) for each in findings]
    findings.with_nodules(moved).save(results / "ct")
    assert {item.nodule.id: item.verdict for item in Review.load(results / "ct").items} == {
        large["id"]: "rejected",
        small["id"]: "accepted",
    }


def test_a_scan_that_has_moved_can_be_pointed_to(tmp_path, crop, predicted, cli):
    cli("predict", save(slices_of(crop.scan), tmp_path / "ct"), "-o", tmp_path / "out", "--write", "json")
    shutil.move(tmp_path / "ct", tmp_path / "elsewhere")
    with reviewing(tmp_path / "out") as client:
        plane = "/api/scans/ct/plane?axis=1&index=30&slab_mm=3.2"
        assert client.get(plane).status_code == 410
        wrong = {"action": "move", "text": str(predicted / "ct")}
        assert client.post("/api/scans/ct/decisions", json=wrong).status_code == 400
        decide(client, "move", text=str(tmp_path / "elsewhere"))
        assert client.get(plane).content == crop.scan.hu[:, 28:33].max(1).astype("<i2").tobytes()


def test_no_one_else_gets_in(results):
    (results / "secret.txt").write_text("secret")
    (results / "ct/lungs.nii.gz").symlink_to(results / "secret.txt")
    with reviewing(results) as client:
        for headers in ({"origin": "http://other.test"}, {"sec-fetch-site": "same-site"}, {"host": "rebound.test"}):
            assert client.get("/api/scans", headers=headers).status_code == 403
            answer = client.post("/api/scans/ct/decisions", json={"action": "fully read"}, headers=headers)
            assert answer.status_code == 403
        for path in ("ct/files/..%2Fsecret.txt", "%2E%2E/files/nodules.json", "ct/files/lungs.nii.gz", "ct%00"):
            assert client.get(f"/api/scans/{path}").status_code == 404
        assert "sandbox" in client.get("/api/scans/ct/files/report.html").headers["content-security-policy"]
    assert not (results / "ct/review.json").exists()
    with reviewing(results, TOKEN) as client:
        assert client.get("/api/scans").status_code == client.get("/?token=wrong").status_code == 401
        assert client.get("/api/scans", headers={"authorization": f"Bearer {TOKEN}"}).status_code == 200
        assert client.get(f"/?token={TOKEN}").status_code == client.get("/api/scans").status_code == 200
        assert client.post("/sign-out").status_code == client.post("/sign-in", data={"token": "x"}).status_code == 401
        assert client.post("/sign-in", data={"token": TOKEN}).status_code == client.get("/api/scans").status_code == 200


def test_a_session_ends_at_sign_out_and_at_a_restart(results):
    with reviewing(results, TOKEN) as client:
        for ends_it in (lambda: client.post("/sign-out"), lambda: client.app.__init__(client.app.app, TOKEN)):
            client.post("/sign-in", data={"token": TOKEN})
            copied = dict(client.cookies)
            assert client.get("/api/scans").status_code == 200
            ends_it()
            client.cookies = copied
            assert client.get("/api/scans").status_code == 401
            client.cookies = {}


def test_signing_in_leads_to_the_scan_and_nowhere_else(results):
    with reviewing(results, TOKEN) as client:
        assert 'value="/view?scan=ct"' in client.get("/view?scan=ct").text
        for then, address in (("/view?scan=ct", "/view?scan=ct"), ("//other.test/", "/")):
            answer = client.post("/sign-in", data={"token": TOKEN, "then": then}, follow_redirects=False)
            assert answer.headers["location"] == address


def test_the_host_header_cannot_stand_in_for_the_path(results, monkeypatch):
    monkeypatch.setattr("starlette.requests.Request.url", URL("http://localhost/health"))  # as before Starlette 1.0.1
    for token, status in ((TOKEN, 401), (None, 403)):
        with reviewing(results, token) as client:
            assert client.get("/api/scans", headers={"host": "localhost/health?"}).status_code == status


def test_another_address_needs_a_token(results, cli):
    status, _, errors = cli("review", results, "--host", "0.0.0.0", "--no-token")
    assert status == 2 and "needs a token" in errors


def test_a_newer_or_damaged_log_is_never_overwritten(results):
    for content, reason in ((json.dumps({"version": 4, "events": []}), "Upgrade"), ("{", "cannot be read")):
        (results / "ct/review.json").write_text(content)
        with reviewing(results) as client:
            assert reason in client.post("/api/scans/ct/decisions", json={"action": "fully read"}).text
        assert (results / "ct/review.json").read_text() == content


@pytest.mark.slow
def test_reviews_become_a_training_set(tmp_path, crop, cli):
    for name, patient in (("a1", "A"), ("a2", "A"), ("b", "B"), ("unread", "C")):
        scan = replace(crop.scan, hu=crop.scan.hu + (patient == "B"))
        save(slices_of(scan, PatientID=patient, StudyInstanceUID=generate_uid()), tmp_path / "in" / name)
    cli("predict", tmp_path / "in", "-o", tmp_path / "out", "--write", "json")
    with reviewing(tmp_path / "out") as client:
        for name, action in (("a1", "accept"), ("a2", "reject"), ("b", "accept")):
            decide(client, action, name, id=client.get(f"/api/scans/{name}").json()["items"][0]["id"])
        decide(client, "fully read", "b")
    assert cli("dataset", tmp_path / "out", "-o", tmp_path / "set")[0] == 0
    cases = {row["seriesuid"]: row for row in table(tmp_path / "set/cases.csv")}
    assert {name: row["partly_labelled"] for name, row in cases.items()} == {"a1": "yes", "a2": "yes", "b": "no"}
    assert cases["a1"]["split"] == cases["a2"]["split"] != cases["b"]["split"]
    assert [row["seriesuid"] for row in table(tmp_path / "set/annotations_rejected.csv")] == ["a2"]
    assert sorted(path.name for path in (tmp_path / "set/masks").iterdir()) == ["a1.nii.gz", "b.nii.gz"]

    quick = ["train.steps=2", "train.batch_size=2", "train.workers=0", "train.patch_size=32", "device=cpu"]
    status, said, errors = cli("train", "--config", tmp_path / "set/config.yaml", "-o", tmp_path / "run", *quick)
    assert status == 0, errors
    assert "Before and after training" in said and "the starting model's calibration was kept" in said
    old, new = (load_model(path).card.calibration for path in (None, tmp_path / "run/model.safetensors"))
    assert new == old and "default_threshold" in cli("info", "--model", tmp_path / "run/model.safetensors")[1]
    assert cli("dataset", tmp_path / "out", "-o", tmp_path / "set")[0] == 2
