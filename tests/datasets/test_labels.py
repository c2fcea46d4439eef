"""What a data set's tables and side files teach."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from support.dicom import save, slices_of
from support.scans import write_scan

from nodulenet import Detector
from nodulenet.core.errors import NoduleNetError
from nodulenet.core.nodule_outputs import TYPE
from nodulenet.core.phantom import make_phantom
from nodulenet.io.datasets import Record, read_dataset
from nodulenet.io.datasets.lidc_xml import read_consensus
from nodulenet.model.targets import TargetBatch, cell_targets
from nodulenet.training.data import TrainingData, prepare_data
from nodulenet.training.dataset import ScheduledPatches, collate
from nodulenet.training.runs import train

PHANTOM = make_phantom(5, (13, 6), (48, 60, 90), (2.0, 0.8, 1.2))
HEADER = "seriesuid,coordX,coordY,coordZ,diameter_mm"


def write_table(path, names, header=HEADER, extra=("", ""), phantom=PHANTOM):
    marks = list(zip(phantom.centers_mm, phantom.diameters_mm, extra))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        "\n".join([header, *(f"{n},{x},{y},{z},{size}{more}" for n in names for (x, y, z), size, more in marks)])
    )


def folder(root, names=("a", "b", "mean"), phantom=PHANTOM, **table):
    for number, name in enumerate(names):
        write_scan(root / f"images/{name}.mha", phantom.scan, phantom.scan.hu + number)
        write_scan(root / f"masks/{name}.mha", phantom.scan, phantom.labels)
    write_table(root / "annotations.csv", names, phantom=phantom, **table)


@pytest.fixture
def config(tmp_path, smoke):
    return lambda *overrides: smoke("data.format=auto", f"data.root={tmp_path}", *overrides)


def prepared(config):
    data = prepare_data(config, read_dataset(config.data))
    return {case.id: case for case in data.train + data.held_out}


def test_editing_a_table_reads_no_voxel(tmp_path, config, monkeypatch):
    folder(tmp_path)
    prepared(config())
    write_table(tmp_path / "annotations.csv", ["a", "b", "mean"], f"{HEADER},type", [",part-solid"])
    monkeypatch.setattr(Record, "read_scan", None)
    monkeypatch.setattr(Record, "read_drawing", None)
    case = prepared(config())["a"]
    assert [(nodule.type, nodule.label) for nodule in case.nodules] == [("part-solid", 1)] and len(case.ignored) == 1


def test_two_studies_in_one_zip_keep_their_own_voxels(tmp_path, config):
    for name, shift in (("first", 0), ("second", 30)):
        slices = slices_of(
            PHANTOM.scan, StudyInstanceUID=f"2.25.{shift}", PatientID=name, RescaleIntercept=shift - 1024
        )
        save(slices, tmp_path / "loose" / name)
    shutil.make_archive(tmp_path / "images/both", "zip", tmp_path / "loose")
    write_table(tmp_path / "annotations.csv", ["first", "second"])
    cases = prepared(config())
    assert np.median(cases["second"].hu() - cases["first"].hu()) == 30


@pytest.mark.slow
@pytest.mark.lowest_versions
def test_any_column_is_learnt_by_naming_it(tmp_path, config, cli):
    folder(tmp_path, header=f"{HEADER},Is big,grade,Histology", extra=[",yes,4.5,adeno", ",no,2,=squamous"])
    model = train(
        config(
            "model.outputs=[Is big, grade, Histology]",
            "train.steps=150",
            "train.mine_every=0",
            "train.validate_every=150",
        ),
        tmp_path / "run",
    )
    findings = Detector.load(model)(PHANTOM.scan, 0)
    big, small = (
        min(findings, key=lambda n: np.linalg.norm(n.center_mm - centre)).outputs for centre in PHANTOM.centers_mm
    )
    assert big["Is big"] > 0.5 > small["Is big"] and (big["Histology"], small["Histology"]) == ("adeno", "=squamous")
    assert (big["grade"], small["grade"]) == pytest.approx((4.5, 2), abs=1)
    cli(
        "predict",
        tmp_path / "images/a.mha",
        "-o",
        tmp_path / "out",
        "--model",
        model,
        "--threshold",
        "0",
        "--write",
        "csv",
    )
    assert ",Is big,grade,Histology," in (tmp_path / "out/predictions.csv").read_text().splitlines()[0]


@pytest.mark.parametrize(
    ("name", "message"),
    [("grde", "columns are: diametermm, grade"), ("grade", "both numbers and words"), ("lung", "already")],
)
def test_a_column_that_cannot_be_learnt(tmp_path, config, name, message):
    folder(tmp_path, header=f"{HEADER},grade", extra=[",4", ",high"])
    with pytest.raises(NoduleNetError, match=message):
        train(config(f"model.outputs=[{name}]"), tmp_path / "run")


def test_in_a_partly_labelled_scan_the_lungs_teach_only_what_is_listed(tmp_path, config, chest):
    folder(tmp_path, ["a", "b"], chest, extra=[""])
    rejected = chest.centers_mm[1]
    (tmp_path / "annotations_rejected.csv").write_text(
        HEADER + "".join(f"\n{n},{{}},{{}},{{}},6".format(*rejected) for n in "ab")
    )
    shutil.rmtree(tmp_path / "masks")
    lung_shares = []
    for partly in ("true", "false"):
        settings = config(
            f"data.partly_labelled={partly}", "augment.generate=0", "augment.paste=0", "train.batch_size=48"
        )
        case = prepared(settings)["a"]
        images, given = collate(list(ScheduledPatches(settings, TrainingData([case], [], [], [], ""), 48)))
        targets = cell_targets(TargetBatch.of(given, [[24] * 3] * 48, [24] * 3, [TYPE], "cpu"), [24] * 3)
        is_lung = (torch.nn.functional.max_pool3d(images, 4).flatten(1) - -800).abs() < 60
        is_unzoomed = torch.stack([target["zoom"] == 1 for target in given])[:, None]
        lung_shares.append(float(targets.negative[is_lung & is_unzoomed].float().mean()))
        assert targets.positive.any() and targets.negative[~is_lung].any()
        points = case.grid.to_voxels([rejected, rejected + np.array([0, 0, 12]), chest.scan.grid.origin])
        assert case.is_unlabelled(points).tolist() == [False, partly == "true", False]
    assert lung_shares[0] < 0.1 < 0.8 < lung_shares[1]


def test_luna16_as_it_unzips(tmp_path, config):
    for fold, name in enumerate("ab"):
        write_scan(tmp_path / f"subset{fold}/subset{fold}/{name}.mhd", PHANTOM.scan)
    write_table(tmp_path / "CSVFILES/annotations.csv", "ab", extra=[""])
    write_table(tmp_path / "evaluationScript/evaluationScript/annotations/annotations_excluded.csv", "ab")
    assert [(len(case.nodules), len(case.ignored)) for case in prepared(config()).values()] == [(1, 2)] * 2


def test_a_tables_own_column_names(tmp_path, config):
    folder(tmp_path, header="LNDbID,x,y,z,w,h", extra=[",13", ",6"])
    columns = "data.columns={seriesuid: LNDbID, coordX: x, coordY: y, coordZ: z, diameter_mm: w+h}"
    assert [nodule.diameter_mm for nodule in prepared(config(columns))["a"].nodules] == [13, 6]


@pytest.mark.parametrize("suffix", ["json", "pkl"])
def test_nndetections_folds_balls_and_findings_to_ignore(tmp_path, config, suffix):
    lumpy = PHANTOM.labels | np.roll(PHANTOM.labels == 1, 5, 2)
    for name, labels in zip("abc", (PHANTOM.labels, lumpy, lumpy)):
        write_scan(tmp_path / f"raw_splitted/imagesTr/{name}_0000.nii.gz", PHANTOM.scan)
        write_scan(tmp_path / f"raw_splitted/labelsTr/{name}.nii.gz", PHANTOM.scan, labels)
    splits = [{"train": ["a", "b"], "val": ["c"]}, {"train": ["a", "c"], "val": ["b"]}]
    (tmp_path / "preprocessed").mkdir()
    (tmp_path / f"preprocessed/splits_final.{suffix}").write_bytes(
        json.dumps(splits).encode() if suffix == "json" else pickle.dumps(splits)
    )
    write_table(tmp_path / "ignore.csv", "a")
    settings = config("data.fold=1", f"data.excluded={tmp_path / 'ignore.csv'}")
    data = prepare_data(settings, read_dataset(settings.data))
    assert [case.id for case in data.held_out] == ["b"] and len(data.train[0].ignored) == 2
    assert [[nodule.label for nodule in case.nodules] for case in data.train] == [[None, None], [1, 2]]
    assert "perfect spheres" in data.notes[0]


def test_a_pickle_runs_no_code(tmp_path, config):
    (tmp_path / "raw_splitted").mkdir()
    (tmp_path / "splits_final.pkl").write_bytes(pickle.dumps(print))
    with pytest.raises(NoduleNetError, match=r"holds a builtins\.print"):
        read_dataset(config().data)


def reading(*squares, series="2.25.5"):
    def roi(low, high, inclusion):
        corners = "".join(
            f"<edgeMap><xCoord>{x}</xCoord><yCoord>{y}</yCoord></edgeMap>"
            for x, y in ((low, low), (high, low), (high, high), (low, high))
        )
        height = f"<imageZposition>{PHANTOM.scan.grid.origin[2]}</imageZposition>"
        return f"<roi>{height}<inclusion>{inclusion}</inclusion>{corners}</roi>"

    return (
        f'<LidcReadMessage xmlns="http://www.nih.gov"><ResponseHeader><SeriesInstanceUid>{series}</SeriesInstanceUid>'
        f"</ResponseHeader><readingSession><unblindedReadNodule>{''.join(roi(*square) for square in squares)}"
        "</unblindedReadNodule></readingSession></LidcReadMessage>"
    )


def test_a_holes_outline_is_outside_the_nodule(tmp_path):
    (tmp_path / "1.xml").write_text(reading((10, 21, "TRUE"), (14, 17, "FALSE")))
    assert read_consensus(tmp_path / "1.xml", PHANTOM.scan.grid, 1)[0].sum() == 10**2 - 4**2


def test_a_resubmitted_reading_wins(tmp_path, config):
    save(slices_of(PHANTOM.scan, SeriesInstanceUID="2.25.5"), tmp_path / "LIDC-IDRI-0777")
    (tmp_path / "tcia-lidc-xml").mkdir()
    for name in ("161-resubmitted-correction-3-9-12.xml", "tcia-lidc-xml/161.xml"):
        (tmp_path / name).write_text(reading((10, 21, "TRUE")))
    assert "resubmitted" in read_dataset(config().data).records[0].outlines.path.name
