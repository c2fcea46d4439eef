import csv
import gzip
import json
import os
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from support.dicom import save, slices_of
from support.processes import torchrun
from support.scans import write_scan

from nodulenet import Findings
from nodulenet.batch import Options, predict_batch
from nodulenet.inference.detector import Detector
from nodulenet.io.tables import read_ids
from nodulenet.jobs.naming import folder_name


def table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def statuses(folder):
    return {row["seriesuid"]: row["status"] for row in table(folder / "status.csv")}


@pytest.fixture
def scans(tmp_path, crop):
    folder = tmp_path / "scans"
    write_scan(folder / "a/ct.nii.gz", crop.scan)
    write_scan(folder / "b/ct.mha", crop.scan, crop.scan.hu[:, :, ::-1])
    write_scan(folder / "=clear [red].nrrd", crop.scan, np.full_like(crop.scan.hu, -850))
    save(slices_of(crop.scan), folder / "dicom/series")
    (folder / "broken.nii").write_text("no scan")
    return folder


@pytest.fixture
def detected(monkeypatch):
    ids, detect = [], Detector.__call__

    def noting(self, scan, *args, **options):
        ids.append(scan.id)
        return detect(self, scan, *args, **options)

    monkeypatch.setattr(Detector, "__call__", noting)
    return ids


def test_a_batch_tells_done_no_nodule_and_failed_apart(cli, scans, tmp_path, crop):
    out = tmp_path / "out"
    status, printed, errors = cli("predict", scans, "-o", out)
    assert status == 1 and errors.count("error:") == 1 and "broken.nii" in errors and "Traceback" not in errors
    assert statuses(out) == {
        "ct": "done",
        "ct-2": "done",
        "dicom": "done",
        "'=clear [red]": "no nodule",
        "broken": "failed",
    }
    assert set(read_ids(out / "status.csv")) >= {"ct", "=clear [red]"}
    assert "=clear [red]: no nodule found" in printed and not (out / "broken").exists()
    rows = {row["seriesuid"]: row for row in table(out / "predictions.csv") if row["label"] == "1"}
    assert list(rows["ct"])[:8] == [
        "seriesuid",
        "coordX",
        "coordY",
        "coordZ",
        "probability",
        "diameter_mm",
        "label",
        "type",
    ]
    for name, sign in (("ct", 1), ("dicom", 1), ("ct-2", -1)):
        centre = [float(rows[name][f"coord{axis}"]) for axis in "XYZ"]
        assert centre == pytest.approx(crop.centers_mm[0] * (sign, 1, 1), abs=0.6)
        assert {path.name for path in (out / name).glob("[!.]*")} == {"nodules.json", "mask.nii.gz", "report.html"}


def test_a_rerun_does_only_what_is_left(cli, scans, detected, crop):
    out = scans / "results"  # among the inputs, so its masks must not pass for scans
    command = ["predict", scans, "-o", out, "--write", "csv,mask"]
    cli(*command)
    first = (out / "predictions.csv").read_bytes()
    for change, redone in [
        (lambda: None, []),
        (lambda: (out / "ct/mask.nii.gz").unlink(), []),
        (lambda: os.utime(scans / "dicom/series/003.dcm", ns=(1, 1)), ["dicom"]),
    ]:
        detected.clear()
        change()
        cli(*command)
        assert detected == redone and (out / "predictions.csv").read_bytes() == first and len(statuses(out)) == 5
    assert (out / "ct/mask.nii.gz").exists()
    detected.clear()
    cli(*command, "--threshold", "0.9")
    assert len(detected) == 4


def test_earlier_files_stay_while_they_match_and_their_removal_is_told(cli, scans, tmp_path, detected):
    out = tmp_path / "out"
    for write in ("csv,mask", "json", "mask,json"):
        cli("predict", scans / "a", "-o", out, "--write", write)
    assert len(detected) == 1 and {path.name for path in out.glob("ct/[!.]*")} == {"mask.nii.gz", "nodules.json"}
    printed = cli("predict", scans / "a", "-o", out, "--write", "json", "--threshold", "1")[1]
    assert "Removed an earlier result's mask.nii.gz" in printed and table(out / "predictions.csv") == []


def test_the_library_takes_one_path_and_one_text(scans, tmp_path, detector):
    (outcome,) = predict_batch(str(scans / "a"), tmp_path / "out", detector, Options(write="json"))
    assert outcome.status == "done" and (tmp_path / "out/ct/nodules.json").exists()


def test_a_later_run_keeps_another_inputs_results_but_not_a_stale_one(cli, scans, tmp_path):
    out = tmp_path / "out"
    for path in ("b/ct.mha", "a/ct.nii.gz"):
        cli("predict", scans / path, "-o", out, "--write", "json")
    assert json.loads((out / "ct/nodules.json").read_text())["input"]["path"].endswith("ct.mha")
    (scans / "a/ct.nii.gz").write_text("damaged since")
    assert cli("predict", scans / "a/ct.nii.gz", "-o", out)[0] == 1 and not (out / "ct-2/nodules.json").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["missing"], 1, "missing: there is no such file"),
        (["."], 1, "is not a scan"),
        (["x", "--write", "pdf"], 2, "Cannot write 'pdf'"),
        (["x", "--threshold", "7"], 2, "from 0 to 1"),
        (["x", "--device", "tpu"], 2, "Unknown device"),
        (["x", "--model", "none"], 1, "no such model"),
        (["x", "--colour"], 2, "unrecognized"),
    ],
)
def test_failures(cli, tmp_path, monkeypatch, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    result = cli("predict", *arguments, "-o", "out")
    assert result[0] == status and message in result[2] and "nodule" not in result[1]
    assert not (tmp_path / "out/predictions.csv").exists()


def test_series_and_patients_that_share_a_path_stay_apart(cli, tmp_path, crop):
    disc, out = tmp_path / "disc", tmp_path / "out"
    save(slices_of(crop.scan) + slices_of(crop.scan), disc)
    cli("predict", disc / "000.dcm", disc / "030.dcm", "-o", out, "--write", "json")
    assert sorted(statuses(out)) == ["disc", "disc-2"]
    cli("predict", save(slices_of(crop.scan, PatientID="next") * 2, disc), "-o", out, "--write", "json")
    assert list(statuses(out)) == ["disc", "disc-2", "disc-3"]
    assert cli("predict", disc, "-o", out, "--series", "1.2")[0] == 1 and len(list(out.glob("*/nodules.json"))) == 3


def test_debug_adds_the_traceback(cli, tmp_path):
    assert "Traceback" in cli("predict", tmp_path / "missing", "-o", tmp_path, "--debug")[2]


@pytest.mark.slow
def test_two_ranks_write_the_same_table(cli, scans, tmp_path):
    (scans / "broken.nii").unlink()
    for count in (1, 2):
        torchrun(count, "-m", "nodulenet", "predict", scans, "-o", tmp_path / str(count), "--write", "csv")
    assert len(table(tmp_path / "1/predictions.csv")) >= 3
    assert (tmp_path / "1/predictions.csv").read_text() == (tmp_path / "2/predictions.csv").read_text()


@pytest.mark.slow
def test_the_demo_finds_its_nodules(cli, tmp_path):
    status, printed, _ = cli("demo", "-o", tmp_path)
    assert status == 0 and "phantom: 3 nodules" in printed and printed.strip().endswith("phantom/report.html")


def test_info(cli):
    from nodulenet.ops import library

    assert json.loads(cli("info", "--json")[1])["ops"] == {"cpu": library.CPU, "cuda": library.CUDA}


def test_help_imports_no_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "nodulenet", "--help"], capture_output=True, text=True
    )
    assert "predict" in result.stdout and "torch" not in result.stderr and "numpy" not in result.stderr


def test_a_rerun_that_cannot_read_an_unchanged_input_keeps_its_results(cli, scans, tmp_path, monkeypatch):
    command = ["predict", scans / "a", "-o", tmp_path / "out"]
    cli(*command, "--write", "json")
    monkeypatch.setattr(gzip, "open", Mock(side_effect=MemoryError))
    status, _, errors = cli(*command, "--threshold", "0.5")
    assert status == 1 and "not enough memory" in errors and "damaged" not in errors
    assert len(Findings.load(tmp_path / "out/ct")) >= 1


def test_a_lock_keeps_a_second_command_out_until_the_first_dies(cli, scans, tmp_path):
    hold = """
import pathlib, sys, nodulenet.core.files
with nodulenet.core.files.locked(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""
    command = ["predict", scans / "a", "-o", tmp_path / "out", "--write", "csv"]
    with subprocess.Popen([sys.executable, "-c", hold, tmp_path / "out"], stdin=-1, stdout=-1) as first:
        first.stdout.readline()
        status, _, errors = cli(*command)
        first.kill()
    assert status == 2 and "another command is writing" in errors and cli(*command)[0] == 0


def test_a_folder_that_cannot_be_written_is_noticed_before_any_work(cli, scans, detected):
    status, _, errors = cli("predict", scans, "-o", "/proc")
    assert status == 2 and "cannot be the output folder" in errors and not detected


def test_a_link_to_itself_fails_alone(cli, scans, tmp_path):
    (scans / "a/loop.nii").symlink_to("loop.nii")
    assert cli("predict", scans / "a", "-o", tmp_path / "out", "--write", "csv")[0] == 1
    assert statuses(tmp_path / "out") == {"ct": "done", "loop": "failed"}


def test_results_say_whose_they_are(cli, tmp_path, crop):
    tags = {"StudyDate": "20240229", "Manufacturer": "ACME", "ConvolutionKernel": ["Br40d", "3"]}
    for patient in ("anna", "ben"):
        save(slices_of(crop.scan, PatientID=patient, **tags), tmp_path / "cohort" / patient / "T0")
    inputs = sorted(tmp_path.glob("cohort/*/T0"))
    status, _, errors = cli("predict", *inputs, "-o", tmp_path / "plain", "--write", "json")
    first, second = table(tmp_path / "plain/status.csv")
    assert status == 0 and "--name" in errors and second["seriesuid"] == "T0-2" and "same name" in second["messages"]
    wanted = {"study_date": "2024-02-29", "maker": "ACME", "kernel": "Br40d\\3", "slice_step_mm": "2.0"}
    assert first.items() >= (wanted | {"study_uid": "2.25.100", "frame_of_reference_uid": "2.25.101"}).items()
    assert (
        first["run_time"]
        and "patient_id" not in first
        and "Phantom" not in (tmp_path / "plain/T0/nodules.json").read_text()
    )

    named = ["--name", "{parent}_{name}_{StudyDate}", "--identify", "--write", "json"]
    assert cli("predict", *inputs, "-o", tmp_path / "named", *named)[0] == 0
    rows = [(row["seriesuid"], row["patient_id"], row["patient_name"]) for row in table(tmp_path / "named/status.csv")]
    assert rows == [(f"{patient}_T0_20240229", patient, "Phantom^Chest") for patient in ("anna", "ben")]
    assert cli("predict", inputs[0], "-o", tmp_path / "x", "--name", "{Patient}")[0] == 2
    assert "has none" in cli("predict", inputs[0], "-o", tmp_path / "x", "--name", "{AccessionNumber}")[2]


@pytest.mark.parametrize(
    ("text", "name"),
    [("a:b*c?", "a_b_c_"), ("CON", "CON_"), ("nul.ct", "nul_.ct"), ("..", "__"), ("console", "console")],
)
def test_folder_names_are_allowed_on_windows(text, name):
    assert folder_name(text) == name


def test_python_without_huge_pages():
    code = "import mmap; vars(mmap).pop('MADV_HUGEPAGE', 0); from nodulenet.cli import run; run(['--version'])"
    assert "nodulenet" in subprocess.check_output([sys.executable, "-c", code], text=True)
