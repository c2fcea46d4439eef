"""What users stored with release 2b280e2 opens whole, though its folders have moved."""

import csv
import json
import shutil
import tarfile
from pathlib import Path

import pytest
from starlette.testclient import TestClient
from support.nodes import Archive, InlineNode, point_queue_at
from support.paths import RELEASE_1
from support.results import decided, items, outputs, table

from nodulenet import Detector, Findings
from nodulenet.io.config_file import load_config
from nodulenet.review.decisions import Review
from nodulenet.service.routes import node_app
from nodulenet.service.settings import node_settings
from nodulenet.training.runs import train


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("2b280e2")
    with tarfile.open(Path(__file__).parent / "2b280e2/stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def home(stored, tmp_path, monkeypatch):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def essence(findings):
    return [(n.id, n.label, n.volume_mm3, n.type, n.category, n.mask.tobytes()) for n in findings]


def test_reading_changes_nothing(home):
    before = outputs(home / "results")
    review = Review.load(home / "results/later")
    assert essence(review.reviewed()) == essence(Findings.load(home / "results/reviewed/later"))
    assert review.progress == "fully read" and sorted(item.verdict for item in review.items) == [
        *("accepted", "rejected", "undecided")
    ]
    assert [item.comment for item in review.items if item.comment] == ["Größer?"]
    assert outputs(home / "results") == before


@pytest.mark.parametrize("has_scans", [True, False])
def test_a_comparison_and_its_decisions_are_taken_over(home, stored, cli, has_scans):
    if not has_scans:
        shutil.rmtree(home / "ct")
    out = home / "results"
    assert cli("collect", out)[0] == 0
    for name in ("earlier", "later", "reviewed/later"):
        assert essence(Findings.load(out / name)) == essence(Findings.load(stored / "results" / name))
    reviewed_report = "reviewed/later/sr.dcm" if has_scans else "later/.nodulenet/outdated/reviewed/sr.dcm"
    assert all((out / path).exists() for path in ("earlier/sr.dcm", "later/sr.dcm", reviewed_report))
    for name in ("predictions.csv", "status.csv", "followup.csv"):
        old, new = (next(csv.reader((root / name).read_text().splitlines())) for root in (stored / "results", out))
        assert new[: len(old)] == old
    later = [row["change"] for row in table(out / "followup.csv") if row["seriesuid"] == "later"]
    assert sorted(later) == ["growing", "resolved", "stable"]  # The reader rejected the new one.
    decided(out, "later", "accept", id=items(out, "later")[-1].nodule.id)
    assert sum(row["change"] == "new" for row in table(out / "followup.csv")) == 1
    assert len(json.loads((out / "later/review.json").read_text())["events"]) == 8


def test_a_folder_of_tables_alone_keeps_its_rows(home, stored, cli):
    assert cli("collect", "bare")[0] == 0
    for name, column in (("status.csv", "status"), ("predictions.csv", "diameter_mm")):
        old, new = ({(row["seriesuid"], row[column]) for row in table(root / "bare" / name)} for root in (stored, home))
        assert new == old


@pytest.mark.slow
def test_a_node_sends_what_it_owed_and_nothing_again(home, detector):
    with Archive() as pacs:
        settings = node_settings(home / "node.yaml", {"send_to": [pacs.address], "settle": 0, "min_free_mb": 0})
        point_queue_at(settings.output, pacs.address)
        owed = {path.read_bytes() for path in (home / "node/.service/outbox").rglob("*.dcm")}
        for _ in range(2):
            with InlineNode(settings, detector) as node:
                node.settle()
                jobs = TestClient(node_app(node)).get("/api/jobs").json()
        assert [job["state"] for job in jobs] == ["done", "done"]
        assert {one.StudyDate for one in pacs.received} == {"20240719"} and len(pacs.received) == 5 < len(owed)

        (old,) = pacs.reports()
        decided(settings.output, jobs[0]["id"], "reject", id=items(settings.output, jobs[0]["id"])[0].nodule.id)
        decided(settings.output, jobs[0]["id"], "fully read")
        with InlineNode(settings, detector) as node:
            node.settle()
        assert pacs.predecessor_of(pacs.reports()[-1]) == old.SOPInstanceUID
        assert "Compared with the study of 2024-01-01" in pacs.words(pacs.reports()[-1])


def test_a_trained_model_finds_what_it_found(stored):
    findings = Detector.load(stored / "model.safetensors", "cpu")(RELEASE_1 / "data/images/case-0.nii.gz")
    old = Findings.load(stored / "own-results/case-0")
    assert len(old) > 0 and findings[0].center_mm == pytest.approx(old[0].center_mm, abs=0.2)
    assert (findings[0].probability, findings[0].diameter_mm) == pytest.approx(
        (old[0].probability, old[0].diameter_mm), abs=0.1
    )


@pytest.mark.slow
def test_a_run_resumes_from_its_middle(home):
    config = load_config(home / "half-run/config.yaml", [f"data.root={RELEASE_1 / 'data'}", "device=cpu"])
    train(config, home / "half-run", resume=True)
    log, whole = ([json.loads(line) for line in open(path)] for path in ("half-run/log.jsonl", "whole-run.jsonl"))  # noqa: SIM115
    assert [record["step"] for record in log] == [record["step"] for record in whole] and log[:5] == whole[:5]
