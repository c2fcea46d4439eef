"""What users stored with release d32a98a opens whole, and is recognised as ours."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from support.nodes import Archive, InlineNode, point_queue_at
from support.paths import RELEASE_1
from support.results import decided, items, outputs, table

from nodulenet import Findings
from nodulenet.review.decisions import Review
from nodulenet.service.settings import NodeSettings


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("d32a98a")
    with tarfile.open(Path(__file__).parent / "2b280e2/stored.tar.xz") as archive:
        archive.extractall(folder, [each for each in archive if each.name.startswith("ct/")], filter="data")
    with tarfile.open(Path(__file__).parent / "d32a98a/stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def home(stored, tmp_path, monkeypatch):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def essence(findings):
    return [(n.id, n.label, n.volume_mm3, n.type, n.mask.tobytes()) for n in findings]


def test_results_are_taken_over_and_only_edited_files_are_kept(home, stored, cli):
    out = home / "results"
    (out / "earlier/mask.nii.gz").write_bytes(b"corrected")
    (out / "earlier/lungs.nii.gz").write_bytes(b"the user's own")
    before = outputs(out)
    status, _, errors = cli("collect", out)
    assert status == 0 and errors.count("warning") == 1
    assert outputs(out).keys() - before.keys() == {"earlier/mask.kept.nii.gz"} and before.keys() <= outputs(out).keys()
    for name in ("earlier", "later", "reviewed/later"):
        assert essence(Findings.load(out / name)) == essence(Findings.load(stored / "results" / name))
    assert Review.load(out / "later").progress == "fully read"
    decided(out, "later", "accept", id=items(out, "later")[-1].nodule.id)
    assert sum(row["change"] == "new" for row in table(out / "followup.csv")) == 1
    assert len(list(out.rglob("*.kept*"))) == 1


def test_a_run_resumes_from_its_middle(home, cli):
    assert cli("train", "--config", "half-run/config.yaml", f"data.root={RELEASE_1 / 'data'}", "--resume")[0] == 0
    log, whole = (
        [json.loads(line) for line in Path(path).read_text().splitlines()]
        for path in ("half-run/log.jsonl", "whole-run.jsonl")
    )
    assert [record["step"] for record in log] == [record["step"] for record in whole] and log[:5] == whole[:5]
    assert not list((home / "half-run").rglob("*.kept*"))


@pytest.mark.parametrize(
    "command",
    [
        [
            "evaluate",
            RELEASE_1 / "own-results",
            "--annotations",
            RELEASE_1 / "data/annotations.csv",
            "-o",
            "evaluation",
        ],
        pytest.param(["export", "--format", "monai", "-o", "monai"], marks=pytest.mark.slow),
        pytest.param(["export", "--format", "triton", "-o", "triton"], marks=pytest.mark.slow),
    ],
)
def test_a_folder_without_digests_is_written_again_and_loses_nothing(home, cli, command):
    folder = home / command[-1]
    before = outputs(folder)
    status, _, errors = cli(*command)
    assert status == 0 and "earlier-release" in errors and before.keys() <= outputs(folder).keys()
    assert set(before.values()) <= {path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_result_without_json_loads_with_its_conclusions(home):
    expected = Findings.load(home / "results/later")
    (home / "results/later/nodules.json").unlink()
    findings = Findings.load(home / "results/later")
    assert findings.nodules == expected.nodules and findings.assessment["category"] == "4B"
    assert essence(findings) == essence(expected)


def test_earlier_config_keys_still_load_and_override(smoke):
    config = smoke("inference.screening_floor=0.2", "model.knows_grain=false", "train.freeze=[screening]")
    assert (config.inference.proposal_threshold, config.model.condition_on_resolution) == (0.2, False)
    assert config.train.freeze == ("proposal_head",)


def test_a_node_sends_what_it_owed_or_held_and_nothing_again(tmp_path, detector):
    with tarfile.open(Path(__file__).parent / "d32a98a/node.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with Archive() as pacs:
        settings = NodeSettings(
            output=tmp_path / "node", send_to=[pacs.address], objects=["sr"], settle=0, keep_days=1e6
        )
        point_queue_at(settings.output, pacs.address)
        for releases_held, expected in ((False, ["owed"]), (True, ["owed", "held"])):
            with InlineNode(settings, detector, releases_held) as node:
                node.settle()
            assert [one.PatientID for one in pacs.received] == expected
