"""No command destroys a user's file: each is run in folders that are seeded with the names of its outputs."""

import random
import shutil
import threading
from pathlib import Path

import pytest
from support.dicom import save, slices_of
from support.paths import CONFIGS, RELEASE_1
from support.results import decided, items, table
from support.scans import write_scan

from nodulenet import NoduleNetError
from nodulenet.cli import main
from nodulenet.reporting.outputs import write_results
from nodulenet.service.node import Node
from nodulenet.service.settings import node_settings

DATA = RELEASE_1 / "data"
CONFIG = ["--config", CONFIGS / "smoke.yaml", "device=cpu", "data.format=auto", f"data.root={DATA}", "data.folds=2"]
TRAIN = ["train", *CONFIG, "train.steps=2", "train.mine_every=0"]
EVERYTHING = "csv,json,mask,html,text,lungs,lobes,slicer,dicom,rtstruct"
SMALL_MODEL = ["--model", RELEASE_1 / "model.safetensors"]
COMMANDS = {
    "predict": ["predict", "../ct/a", "-o", ".", "--write", EVERYTHING],
    "measure": ["measure", "../ct/a", "--points", "../points.csv", "-o", "."],
    "compare": ["compare", "../ct", "-o", ".", "--write", "csv,json"],
    "evaluate": ["evaluate", RELEASE_1 / "own-results", "--data", DATA, "-o", "."],
    "preview": ["preview", *CONFIG],
    "train": [*TRAIN, "-o", ".", "--overwrite"],
    "resume": [*TRAIN, "-o", ".", "--resume"],
    "cross-validate": [*TRAIN, "-o", ".", "--cross-validate", "--overwrite"],
    "monai": ["export", "--format", "monai", "-o", ".", *SMALL_MODEL],
    "triton": ["export", "--format", "triton", "-o", ".", *SMALL_MODEL],
    "demo": ["demo", "-o", "."],
}
MARKS = {"predict": (), "demo": pytest.mark.release, "triton": pytest.mark.release}
# Names that some command once removed or replaced, whether or not this one writes them.
BYSTANDERS = (
    *("reviewed/mine/notes.txt", "reviewed/a/mask.nii.gz", "reviewed/status.csv", "followup.csv", "followup.json"),
    *("test/test_mine.py", "checkpoints/mine.pt", "tensorboard/events.out.tfevents.1", "fold-7/config.yaml"),
    *("a/notes.txt", ".partial-notes", "scripts/mine.py", "froc.png", "LICENSE", "seg.dcm"),
)


def visible_files(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(str(path) for path in paths if not any(part.startswith(".nodulenet") for part in path.parts))


def seed(folder, names):
    """Returns the content of each."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"The user's own {name}")
    return {name: (folder / name).read_bytes() for name in names}


def is_kept(folder, name, content):
    """Under its own name or beside it."""
    path = folder / name
    return any(
        each.is_file() and each.read_bytes() == content for each in path.parent.glob(f"{path.name.split('.')[0]}*")
    )


@pytest.fixture
def home(tmp_path, crop):
    for name, day in (("a", "20240101"), ("b", "20240701")):
        save(slices_of(crop.scan, StudyDate=day, StudyInstanceUID=f"2.25.{day}"), tmp_path / "ct" / name)
    (tmp_path / "points.csv").write_text("seriesuid,coordX,coordY,coordZ\na,{},{},{}\n".format(*crop.centers_mm[0]))
    return tmp_path


@pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, pytest.mark.slow)) for n in COMMANDS])
def test_a_command_stops_or_keeps_whatever_it_did_not_write(home, cli, monkeypatch, name):
    def run_in(folder):
        folder.mkdir(exist_ok=True)
        monkeypatch.chdir(folder)
        status, _, errors = cli(*COMMANDS[name])
        return status, errors

    clean = home / "clean"
    assert run_in(clean)[0] == 0
    outputs = [file for file in visible_files(clean) if "tfevents" not in file]

    crowded = home / "crowded"
    seeded = seed(crowded, [file for file in BYSTANDERS if file not in outputs])
    assert run_in(crowded)[0] == 0
    assert {file: (crowded / file).read_bytes() for file in seeded} == seeded
    assert set(outputs) <= set(visible_files(crowded))

    for number, file in enumerate(random.Random(0).sample(outputs, min(len(outputs), 12))):
        folder = home / f"collision-{number}"
        seeded = seed(folder, [file])
        status, errors = run_in(folder)
        assert is_kept(folder, file, seeded[file]) and Path(file).name in errors
        if status:  # The demo is two commands, and the second may stop after the first has run.
            assert status == 2 and (name == "demo" or visible_files(folder) == [file])

    for file in outputs:  # Trailing white space leaves every format readable.
        (clean / file).write_bytes((clean / file).read_bytes() + b" ")
    edited = {file: (clean / file).read_bytes() for file in outputs}
    run_in(clean)
    assert [file for file in outputs if not is_kept(clean, file, edited[file])] == []


def test_results_go_into_no_folder_that_holds_the_input(tmp_path, cli, crop):
    study = save(slices_of(crop.scan), tmp_path / "archive/patient")
    (tmp_path / "e/lungs").mkdir(parents=True)
    volume = write_scan(tmp_path / "e/lungs/lungs.nii.gz", crop.scan)
    for scan, folder in ((study, tmp_path / "archive"), (volume, tmp_path / "e")):
        before = visible_files(folder)
        status, _, errors = cli("predict", scan, "-o", folder)
        assert status == 2 and "holds the input" in errors and visible_files(folder) == before


def test_an_input_is_never_replaced_even_if_we_wrote_it(home, cli, monkeypatch):
    monkeypatch.chdir(home)
    assert cli("predict", "ct/a", "-o", "out", "--write", "csv")[0] == 0
    assert cli(*TRAIN, "-o", "run")[0] == 0
    shutil.copy("run/model.safetensors", "model.bin")
    for path, command in (
        ("out/predictions.csv", ["measure", "ct/a", "--points", "out/predictions.csv", "-o", "out"]),
        ("run/model.safetensors", [*TRAIN, "train.init_from=run/model.safetensors", "-o", "run", "--overwrite"]),
        ("model.bin", ["export", "--model", "model.bin", "-o", "model.bin"]),
    ):
        before = Path(path).read_bytes()
        status, _, errors = cli(*command)
        assert status == 2 and f"{Path(path).name}: this input would be replaced" in errors
        assert Path(path).read_bytes() == before
    config = Path("run/config.yaml").read_bytes()
    assert cli("train", "--config", "run/config.yaml", "seed=1", "-o", "run", "--overwrite")[0] == 0
    assert Path("run/config.kept.yaml").read_bytes() == config
    assert len(list(Path("run/tensorboard").iterdir())) == 1


def test_collect_and_a_review_keep_a_corrected_mask(home, cli, monkeypatch):
    monkeypatch.chdir(home)
    out = home / "out"
    assert main(["predict", "ct/a", "-o", "out", "--write", "json,mask"]) == 0
    ours = (out / "a/mask.nii.gz").read_bytes()
    seeded = seed(out, ["a/mask.nii.gz", "a/seg.dcm", "reviewed/a/notes.txt", "reviewed/index.html"])
    status, _, errors = cli("collect", "out")
    assert status == 0 and "mask.kept.nii.gz" in errors and (out / "a/mask.nii.gz").read_bytes() == ours
    decided(out, "a", "accept", id=items(out, "a")[0].nodule.id)
    seeded |= seed(out, ["reviewed/a/mask.nii.gz"])
    decided(out, "a", "undo")
    assert all(is_kept(out, file, content) for file, content in seeded.items())
    assert visible_files(out / "reviewed/a") == ["mask.kept.nii.gz", "notes.txt"]
    assert [row["status"] for row in table(out / "status.csv")] == ["done"]


def test_a_program_that_writes_results_keeps_other_files(tmp_path, detector, crop):
    findings = detector(crop.scan)
    seeded = seed(tmp_path, ["mask.nii.gz", "seg.dcm", "nodules.json"])
    for _ in range(2):
        findings.save(tmp_path)
        write_results(tmp_path, crop.scan, findings, ("mask", "json", "dicom"))
    assert all(is_kept(tmp_path, file, content) for file, content in seeded.items())
    assert len(visible_files(tmp_path)) == 5


@pytest.mark.parametrize("file", ["index.html", "followup.csv", ".service/uploads/mine"])
def test_a_node_does_not_start_on_a_users_files(tmp_path, file):
    seeded = seed(tmp_path, [file])
    settings = node_settings(None, {"output": tmp_path, "dicom_port": 0})
    with pytest.raises(NoduleNetError, match="did not write"), Node.running(settings, threading.Event()):
        pass
    assert (tmp_path / file).read_bytes() == seeded[file]
