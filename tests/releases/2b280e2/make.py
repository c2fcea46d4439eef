"""Made the archive beside it, with release 2b280e2 installed and its tests/ on the path. It is never made again."""

import json
import shutil
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from starlette.testclient import TestClient
from support.dicom import save, slices_of
from support.servers import eventually, free_port, orthanc, started

from nodulenet.cli import main
from nodulenet.phantom import make_followup
from nodulenet.training.run_folder import RunFolder
from nodulenet.web.app import review_app
from nodulenet.web.desk import Desk

SMOKE = Path(sys.argv[1], "configs/smoke.yaml")
LABELLED = Path(sys.argv[1], "tests/releases/f96997d/data")


def nodulenet(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def read(client, scan):
    """Rejects the smallest finding, and corrects and accepts the largest."""

    def decide(action, **content):
        return client.post(f"/api/scans/{scan}/decisions", json={"action": action, **content}).raise_for_status().json()

    items = sorted(client.get(f"/api/scans/{scan}").json()["items"], key=lambda item: item["diameter_mm"])
    decide("reject", id=items[0]["id"])
    decide("grow", id=items[-1]["id"])
    decide("comment", id=items[-1]["id"], text="Größer?")
    decide("accept", id=items[-1]["id"])
    decide("undo", target=decide("type", id=items[1]["id"], text="non-solid")["last"]["number"])
    decide("fully read")


for scan, day in zip(make_followup(0, (130.0, 150.0, 220.0)), ("20240101", "20240719")):
    coarse = replace(scan, hu=((scan.hu + 50) // 128 * 128).clip(-1024).astype(np.int16))
    save(slices_of(coarse, StudyDate=day, StudyInstanceUID=f"2.25.{day}"), Path("ct", scan.id))

nodulenet(
    "compare", "ct/earlier", "ct/later", "-o", "results", "--guideline", "lung-rads", "--write", "csv,json,mask,dicom"
)
desk = Desk(Path("results"), "reader")
read(TestClient(review_app(desk), base_url="http://localhost"), "later")
desk.close()
main(["predict", "ct/earlier", "absent.nii", "-o", "bare", "--write", "csv"])

# The earlier study has reached the PACS. The later one is signed, and still owed to it.
port = free_port()
settings = {"output": "node", "dicom_port": 0, "settle": 1, "hold_for_review": True, "guideline": "lung-rads"}
Path("node.yaml").write_text(json.dumps({"version": 1, **settings, "send_to": f"ORTHANC@127.0.0.1:{port}"}))
with started(Path("log"), "serve", "--config", "node.yaml") as node:
    with orthanc(Path("pacs").resolve(), port):
        node.store("ct/earlier")
        first = node.jobs(1, "held")[0]["id"]
        node.http.post(f"/api/scans/{first}/decisions", json={"action": "fully read"}).raise_for_status()
        node.jobs(1)
    node.store("ct/later")
    read(node.http, node.jobs(2, "held", "done")[0]["id"])
    eventually(lambda: any(step["step"] == "pending" for step in node.steps()))
    node.process.terminate()
    node.process.wait()

keep = RunFolder.save_checkpoint


def keep_the_middle(self, name, state):
    keep(self, name, state)
    if name == "last" and state["state"]["step"] == 40:
        shutil.copytree(self.path, "half-run", ignore=shutil.ignore_patterns("tensorboard", "best.pt", "*.safetensors"))


RunFolder.save_checkpoint = keep_the_middle
nodulenet("train", "--config", SMOKE, "data.format=auto", f"data.root={LABELLED}", "data.folds=3", "-o", "run")
shutil.copy("run/model.safetensors", "model.safetensors")
shutil.copy("run/log.jsonl", "whole-run.jsonl")
nodulenet("predict", LABELLED / "images", "-o", "own-results", "--model", "model.safetensors", "--write", "json")

with tarfile.open("stored.tar.xz", "w:xz") as archive:
    for name in (
        "ct",
        "results",
        "bare",
        "node",
        "node.yaml",
        "half-run",
        "whole-run.jsonl",
        "model.safetensors",
        "own-results",
    ):
        archive.add(name)
