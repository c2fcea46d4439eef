"""Every output says what is true now, whichever command came first."""

import errno
import json
import os
import re
import shutil
from dataclasses import replace

import pytest
from support.dicom import save, slices_of
from support.results import decided, items, outputs, rebuilt, table
from support.scans import write_scan

from nodulenet import Detector, Findings
from nodulenet.cli import main
from nodulenet.core.phantom import make_phantom
from nodulenet.reporting.results.folder import ResultsFolder
from nodulenet.review.decisions import Review
from nodulenet.review.web.review_service import ReviewService

GRADED = ("--guideline", "lung-rads", "--write", "csv,json,text")


def study(scan, folder, day, **tags):
    return save(slices_of(scan, **{"StudyDate": day, "StudyInstanceUID": f"2.25.{day}", **tags}), folder)


@pytest.fixture(scope="module")
def compared(tmp_path_factory, pair):
    home = tmp_path_factory.mktemp("compared")
    study(pair[0], home / "ct/earlier", "20240101", PatientAge="062Y", PatientSex="M")
    study(pair[1], home / "ct/later", "20240719", PatientAge="062Y", PatientSex="M")
    assert main(["compare", str(home / "ct"), "-o", str(home / "out"), *GRADED]) == 0
    return home


@pytest.fixture
def home(compared, tmp_path, monkeypatch):
    """`ct` and `out` have moved here together."""
    shutil.copytree(compared, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def changes(out, name="later"):
    return sorted(row["change"] for row in table(out / "followup.csv") if row["seriesuid"] == name)


def index_rows(out):
    text = (out / "index.html").read_text(encoding="utf-8").split('id="rows">')[1].split("</script>")[0]
    return {row["id"]: row for row in json.loads(text)}


def with_change(out, change):
    (nodule,) = (each for each in Findings.load(out / "later") if each.change.startswith(change))
    return nodule


def reject_the_one_that_goes(out):
    (row,) = (row for row in table(out / "followup.csv") if row["change"] == "resolved")
    (then,) = (
        each
        for each in table(out / "followup.csv")
        if each["track"] == row["track"] and each is not row and each["seriesuid"] == "earlier"
    )
    nodule = next(each for each in Findings.load(out / "earlier") if str(each.label) == then["label"])
    decided(out, "earlier", "reject", id=nodule.id)


def test_a_rejection_in_the_earlier_scan_reaches_the_comparison(home):
    out = home / "out"
    assert changes(out) == ["growing", "new", "resolved", "stable"]
    reject_the_one_that_goes(out)
    assert changes(out) == ["growing", "new", "stable"] and "resolved" not in index_rows(out)["later"]["change"]
    assert ">resolved<" not in (out / "followup.html").read_text(encoding="utf-8")
    assert index_rows(out)["earlier"]["nodules"] == 2 and len(Findings.load(out / "earlier")) == 3
    assert outputs(out).keys() == outputs(rebuilt(out, home / "again")).keys()
    decided(out, "earlier", "undo")
    assert changes(out) == ["growing", "new", "resolved", "stable"] and not (out / "reviewed/earlier").exists()


def test_every_page_is_current_or_links_to_the_one_that_is(home, cli):
    out = home / "out"
    cli("compare", "ct", "-o", "out", "--write", "html,text")

    def linked(page, text):
        (address,) = re.findall(f'href="([^"#]*)[^"]*">{text}', page.read_text(encoding="utf-8"))
        return (page.parent / address).resolve()

    assert "Superseded" not in (out / "later/report.html").read_text(encoding="utf-8")
    reject_the_one_that_goes(out)
    for name in ("earlier", "later"):
        current = linked(out / name / "report.html", "Open the current report")
        assert current == (out / index_rows(out)[name]["link"]).resolve()
        assert (
            linked(current, "See each nodule")
            == linked(out / "index.html", "Nodules over time")
            == out / "followup.html"
        )
    assert "resolved" not in current.read_text(encoding="utf-8")
    assert (out / "later/report.txt").read_text(encoding="utf-8").startswith("SUPERSEDED")
    assert "No reader has reviewed" not in (out / "earlier/report.html").read_text(encoding="utf-8")
    decided(out, "earlier", "undo")
    assert "Superseded" not in (out / "later/report.html").read_text(encoding="utf-8")
    assert not (out / "reviewed/later").exists()


def test_the_worklist_does_not_wait_for_a_comparison(home):
    decided(home / "out", "earlier", "fully read", derives=False)
    with ResultsFolder(home / "out").catalogue.case("earlier").locked():  # as another process does while it compares
        service = ReviewService(home / "out")
        assert [(row["status"], row.get("category")) for row in service.worklist()] == [("being compared", None)] * 2
    service.close()
    assert [row["status"] for row in service.worklist()] == ["done"] * 2


def test_the_last_match_with_an_earlier_finding_stands(home):
    out = home / "out"
    stable, new = with_change(out, "stable"), with_change(out, "new")

    def matches():
        return ResultsFolder(out).conclusion("later").prior.matches

    earlier = matches()[stable.id]
    decided(out, "later", "match", id=stable.id, text=earlier)
    decided(out, "later", "match", id=new.id, text=earlier)
    assert matches()[new.id] == earlier and stable.id not in matches()
    decided(out, "later", "match", id=stable.id, text=earlier)
    decided(out, "later", "match", id=stable.id, text="")
    assert earlier not in matches().values()


def test_a_decision_may_come_before_the_comparison(home, cli):
    new = with_change(home / "out", "new")
    cli("predict", "ct/later", "-o", "second", "--write", "csv,json")
    decided(home / "second", "later", "reject", id=new.id)
    assert cli("compare", "ct", "-o", "second", "--write", "csv,json")[0] == 0
    assert changes(home / "second") == ["growing", "resolved", "stable"]
    rows = [row for row in table(home / "second/predictions.csv") if row["seriesuid"] == "later"]
    assert len(rows) == 3 and all(row["change"] and row["tracking_uid"] for row in rows)  # with no guideline


@pytest.mark.slow
def test_a_review_survives_a_new_model_which_says_what_is_new(home, cli, other_model):
    out = home / "out"
    growing, new, stable = (with_change(out, change) for change in ("growing", "new", "stable"))
    findings = Findings.load(out / "later")
    findings.with_nodules(each for each in findings if each.id == growing.id).save(out / "later")
    decided(out, "later", "grow", id=growing.id)
    decided(out, "later", "accept", id=growing.id)
    decided(out, "later", "add", point=new.center_mm)
    decided(out, "later", "type", id=items(out, "later")[-1].nodule.id, text="non-solid")
    decided(out, "later", "fully read")
    before = Review.load(out / "later").reviewed()

    assert cli("compare", "ct", "-o", "out", "--model", other_model, *GRADED)[0] == 0
    after = Findings.load(out / "reviewed/later")
    assert after.model_sha256 != before.model_sha256 and after.assessment["category"] == "4B"
    kept = {(each.id, each.type, each.category) for each in after}
    assert len(after) == 3 and {(each.id, each.type, each.category) for each in before} < kept
    edited = [each.volume_mm3 for findings in (before, after) for each in findings if each.id == growing.id]
    assert edited[0] == edited[1] > growing.volume_mm3
    (unseen,) = (each for each in after if each.overlaps(stable))
    assert f"New since the review: finding {unseen.label} " in (out / "reviewed/later/report.html").read_text("utf-8")
    assert index_rows(out)["later"]["review"] == "changed since it was read"


def test_a_second_patient_and_a_late_earlier_scan_add_to_the_comparison(home, cli, pair):
    for scan, day in zip(pair, ("20200101", "20200719")):
        study(scan, home / f"other/{day}", day, PatientID="other")
    assert cli("compare", "other", "-o", "out", *GRADED)[0] == 0
    rows = table(home / "out/followup.csv")
    patients = {row["seriesuid"]: row["patient"] for row in rows}
    assert patients["earlier"] == patients["later"] != patients["20200101"] == patients["20200719"] != ""
    assert len({row["track"] for row in rows}) == 8 and "P-4711" not in (home / "out/followup.csv").read_text()

    assert cli("compare", study(pair[0], home / "oldest", "20230101"), "-o", "out", *GRADED)[0] == 0
    assert changes(home / "out", "earlier") == ["stable"] * 3 and changes(home / "out", "20200719") == changes(
        home / "out"
    )


def test_a_stranger_among_the_priors_is_set_aside(home, cli):
    study(make_phantom(7, (9,), (130, 150, 220), (2, 1, 1)).scan, home / "ct/stranger", "20240301")
    status, printed, _ = cli("compare", "ct", "-o", "out", *GRADED)
    assert status == 0 and "was set aside" in printed
    assert changes(home / "out") == ["growing", "new", "resolved", "stable"] and changes(home / "out", "stranger") == []


def test_two_reconstructions_of_one_day_are_no_time_points(home, cli, pair):
    study(pair[1], home / "twins/b", "20240101", StudyInstanceUID="2.25.9")
    assert cli("compare", "ct/earlier", "twins/b", "-o", "second", *GRADED)[0] == 0
    assert not {"growing", "new", "resolved"} & {row["change"] for row in table(home / "second/followup.csv")}


def test_dummy_dates_order_nothing(home, cli, pair):
    for scan, time in zip(pair, ("1500", "0900")):
        study(scan, home / "dummies" / scan.id, "19000101", StudyTime=time, StudyInstanceUID=f"2.25.{time}")
    status, _, errors = cli("compare", "dummies", "-o", "second", *GRADED)
    assert status == 2 and "--dates" in errors and not (home / "second/followup.csv").exists()
    assert cli("compare", "dummies", "-o", "second", *GRADED, "--dates", "2024-01-01,2024-07-19")[0] == 0
    assert changes(home / "second") == ["growing", "new", "resolved", "stable"]


def test_a_renamed_input_keeps_its_case(home, cli, compared, monkeypatch):
    cli("compare", "ct", "-o", "out", *GRADED)
    decided(home / "out", "later", "reject", id=with_change(home / "out", "new").id)
    monkeypatch.setattr(Detector, "__call__", None)
    assert cli("predict", (home / "ct/later").rename(home / "ct/july"), "-o", "out", *GRADED)[0] == 0
    assert [row["seriesuid"] for row in table(home / "out/status.csv")] == ["earlier", "july"]
    assert changes(home / "out", "july") == ["growing", "resolved", "stable"]
    assert [path.name for path in (home / "out/reviewed").glob("*/") if path.is_dir()] == ["july"]


def test_compare_warns_of_numbered_ids(tmp_path, cli, pair):
    paths = [write_scan(tmp_path / f"{scan.id}.nii", scan) for scan in pair[:2]]
    for path in paths:
        path.with_suffix("").mkdir()
        path.rename(path.with_suffix("") / "ct.nii")
    folders = [path.with_suffix("") / "ct.nii" for path in paths]
    errors = cli("compare", *folders, "-o", tmp_path / "out", "--dates", "2024-01-01,2024-07-19", "--write", "csv")[2]
    assert "their ids got numbers" in errors and "got a number" in table(tmp_path / "out/status.csv")[1]["messages"]


def test_a_run_with_nothing_new_rewrites_nothing(home, cli):
    def stamps():
        paths = (path for path in (home / "out").rglob("*") if path.is_file() and "lock" not in path.name)
        return {path: path.stat().st_mtime_ns for path in paths}

    decided(home / "out", "later", "fully read")
    cli("compare", "ct", "-o", "out", *GRADED)
    before = stamps()
    for command in (
        ["compare", "ct", "-o", "out", *GRADED],
        ["predict", "ct", "-o", "out", *GRADED],
        ["collect", "out"],
    ):
        assert cli(*command)[0] == 0 and stamps() == before


@pytest.mark.parametrize("file", [".nodulenet.json", "review.json", ".nodulenet/detection-*", "nodules.json"])
@pytest.mark.parametrize("content", [b"", b'{"version": 1, "eve', b"[]"])
def test_a_damaged_file_costs_only_its_own_case(home, cli, crop, file, content):
    out = home / "out"
    cli("predict", write_scan(home / "crop.nii", crop.scan), "-o", "out", *GRADED)
    decided(out, "crop", "fully read")
    others = {name: held for name, held in outputs(out).items() if name.startswith(("earlier", "later", "followup"))}
    (path,) = (out / "crop").glob(file)
    path.write_bytes(content)
    if "detection" in file:  # It is read only when something is derived from it.
        (out / "crop/report.txt").unlink()
    status, _, errors = cli("collect", "out")
    assert others.items() <= outputs(out).items() and len(table(out / "status.csv")) == 3
    if file == "nodules.json":
        assert status == 0 and len(Findings.load(out / "crop")) == 1
    else:
        assert status == 1 and path.name in errors and "crop" in errors
    if file != "review.json":
        assert cli("predict", "crop.nii", "-o", "out", *GRADED)[0] == 0
        assert Review.load(out / "crop").progress == "fully read"


@pytest.mark.parametrize("room", range(0, 9, 2))
def test_a_case_that_met_a_full_disk_succeeds_once_there_is_room(tmp_path, cli, crop, monkeypatch, room):
    command = ["predict", write_scan(tmp_path / "ct.nii", crop.scan), "-o", tmp_path / "out"]
    rename, left = os.replace, iter(range(room))

    def until_full(*paths):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        rename(*paths)

    with monkeypatch.context() as patch:
        patch.setattr("os.replace", until_full)
        status, _, errors = cli(*command)
    assert status == 1 and "No space left" in errors
    assert cli(*command)[0] == 0 and Findings.load(tmp_path / "out/ct").warnings == ()
    assert outputs(tmp_path / "out") == outputs(rebuilt(tmp_path / "out", tmp_path / "again"))
    assert [row["status"] for row in table(tmp_path / "out/status.csv")] == ["done"]


def test_a_case_keeps_its_guideline_until_another_is_given(home, cli):
    for arguments, guideline in (
        ([], "lung-rads"),
        (["--guideline", "fleischner"], "fleischner"),
        (["--guideline", "none"], None),
    ):
        cli("predict", "ct/later", "-o", "out", *arguments)
        assert (Findings.load(home / "out/later").assessment or {}).get("guideline") == guideline


def test_the_report_is_dictated_and_follows_the_reader(home):
    out = home / "out"
    growing = with_change(out, "growing")
    text = (out / "later/report.txt").read_text(encoding="utf-8")
    assert f"{growing.mean_diameter_mm} mm solid nodule" in text and f"image {growing.slice_number})" in text
    assert all(part in text for part in ("lobe", "since 2024-01-01", "Brock risk", "4B: diagnostic work-up"))
    for change in ("growing", "new"):
        decided(out, "later", "reject", id=with_change(out, change).id)
    text = (out / "reviewed/later/report.txt").read_text(encoding="utf-8")
    assert "4B" not in text and "growing" not in text and "2 rejected" in text and "Phantom" not in text


def test_a_table_of_patients_gives_what_dicom_does_not(tmp_path, cli, chest):
    scan = write_scan(tmp_path / "ct.nii", replace(chest.scan))
    cli("predict", scan, "-o", tmp_path / "out", "--write", "csv,json")
    assert all(
        each.brock_risk is None and "age and sex" in each.brock_inputs for each in Findings.load(tmp_path / "out/ct")
    )
    (tmp_path / "patients.csv").write_text("\ufeffID;Age;Sex;Family history\r\nct;70;F;yes\r\nother;55;M;\r\n")
    assert cli("predict", scan, "-o", tmp_path / "out", "--patients", tmp_path / "patients.csv")[0] == 0
    rows = table(tmp_path / "out/predictions.csv")
    assert all(
        0 < float(row["brock_risk"]) < 1 and "age 70, female, family history" in row["brock_inputs"] for row in rows
    )
    for content, reason in (
        ("id,age\nCT,70", "Correct the ids"),
        ("id,sex\nct,2", "line 2"),
        ("id,years\nct,70", "none of"),
    ):
        (tmp_path / "patients.csv").write_text(content)
        assert reason in cli("predict", scan, "-o", tmp_path / "out", "--patients", tmp_path / "patients.csv")[2]
