"""Plans come from the real index. Transfers go through the real client, to a stand-in on loopback."""

import io
import subprocess
import sys

import numpy as np
import pydicom
import pytest
from pydicom import Dataset
from support.labels import write_seg
from support.object_store import object_store
from support.paths import ROOT

from nodulenet.core.config import DataConfig
from nodulenet.io import download
from nodulenet.io.collections import COLLECTIONS
from nodulenet.io.datasets import lidc_xml, read_dataset
from nodulenet.io.tables import read_ids

pytestmark = pytest.mark.slow
MANIFEST = ROOT / "scripts/recipe/manifest.csv"
TEXTURES = {1: ("RID50153", "non-solid pulmonary nodule"), 5: ("RID50151", "solid pulmonary nodule")}


def test_the_plans_match_the_published_counts(cli):
    status, output, _ = cli("download", "lidc", "--dry-run")
    assert status == 0 and "(1,018 CT, 6,859 SEG, 6,859 SR) of 1010 patients" in output and "CC BY 3.0" in output
    assert (
        len(
            {
                series.patient
                for series in download.plan_download(["lidc"])
                if not series.has_no_lesions and series.modality == "CT"
            }
        )
        == 875
    )
    nlst = download.plan_download(["nlstseg"])
    assert sum(series.modality == "SEG" for series in nlst) == len({series.patient for series in nlst}) == 601
    assert {series.patient for series in download.plan_download(["lidc"], 2)} == {"LIDC-IDRI-0001", "LIDC-IDRI-0002"}


def test_every_series_of_the_recipe_can_be_downloaded():
    wanted = read_ids(MANIFEST)
    plan = download.plan_download([name for name in COLLECTIONS if name != "nlstseg"], only=wanted)
    assert sorted(series.uid for series in plan if series.modality == "CT") == sorted(wanted)
    assert [series.modality for series in plan if series.patient.startswith("113_")] == ["RTSTRUCT", "CT"]


def _code(value, meaning):
    code = Dataset()
    code.CodeValue, code.CodeMeaning = value, meaning
    return [code]


def _report(study, name, ratings):
    report, group = Dataset(), Dataset()
    report.update({"SOPClassUID": pydicom.uid.EnhancedSRStorage, "SOPInstanceUID": pydicom.uid.generate_uid()})
    report.update({"Modality": "SR", "StudyInstanceUID": study, "SeriesDescription": f"{name} evaluations"})
    codes = {
        "C41144": TEXTURES.get(ratings["texture"], ("004", f"{ratings['texture']:g} out of 5")),
        "RID36042": ("905", f"{ratings['malignancy']:g} out of 5 (Highly Suspicious for Cancer)"),
    }
    group.ContentSequence = [Dataset() for _ in codes]
    for item, (concept, value) in zip(group.ContentSequence, codes.items()):
        item.ConceptNameCodeSequence, item.ConceptCodeSequence = _code(concept, ""), _code(*value)
    report.ContentSequence = [group]
    content = io.BytesIO()
    report.save_as(content, implicit_vr=True, little_endian=True, enforce_file_format=True)
    return content.getvalue()


@pytest.fixture(scope="module")
def published(shared, real_scan, tmp_path_factory):
    """LIDC-IDRI-0001 under its keys in the bucket, with a segmentation and a report made from each reader's XML."""
    folder = shared / "lidc/images/scan-0001"
    rows = download._client().index.query("PatientID == 'LIDC-IDRI-0001'")
    keys = {kind: [f"{uuid}/" for uuid in own.crdc_series_uuid] for kind, own in rows.groupby("Modality")}
    paths = sorted(folder.glob("*.dcm"))
    objects = {keys["CT"][0] + path.name: path.read_bytes() for path in paths}
    slices = sorted(
        (pydicom.dcmread(path, stop_before_pixels=True) for path in paths), key=lambda one: one.ImagePositionPatient[2]
    )
    outlines, _ = lidc_xml._marks(next(folder.glob("*.xml")), real_scan.grid)
    for outline, seg_key, report_key in zip(outlines, keys["SEG"], keys["SR"], strict=True):
        name = f"Nodule 1 - Annotation {outline.reader}"
        mask = np.zeros(real_scan.grid.shape, bool)
        mask.flat[outline.voxels] = True
        path = write_seg(tmp_path_factory.mktemp("seg") / "1.dcm", slices[80:100], {name: mask[80:100]})
        seg = pydicom.dcmread(path)
        seg.SeriesDescription = f"Segmentation of {name}"
        seg.save_as(path)
        objects[f"{seg_key}1.dcm"] = path.read_bytes()
        objects[f"{report_key}1.dcm"] = _report(seg.StudyInstanceUID, name, outline.ratings)
    return objects


def test_a_download_resumes_trains_and_rebuilds_the_recipes_cube(tmp_path, cli, monkeypatch, shared, published):
    root = tmp_path / "my data"
    command = ("download", "lidc", "--patients", 1, "-o", root)
    objects = dict(list(published.items())[1:])
    with object_store(objects) as (address, fetched):
        monkeypatch.setattr("idc_index.index.aws_endpoint_url", address)
        assert cli(*command, "--dry-run")[0] == 0 and not root.exists() and not fetched
        status, _, errors = cli(*command)
        assert status == 1 and "only 132 of the 133 files" in errors and not list(root.glob("*/CT_*"))
        objects.update(published)
        fetched.clear()
        assert cli(*command)[0] == 0 and len(fetched) == 133
        assert cli(*command)[0] == 0 and len(fetched) == 133

    (record,) = read_dataset(DataConfig(root=root)).records
    (nodule,) = record.load().nodules
    (expected,) = next(
        each for each in read_dataset(DataConfig(root=shared / "lidc")).records if each.id == "scan-0001"
    ).nodules
    assert nodule.center_mm == pytest.approx(expected.center_mm, abs=0.5)
    assert nodule.diameter_mm == pytest.approx(expected.diameter_mm, rel=0.03)
    assert [nodule.values[name] for name in ("type", "malignancy")] == [expected.type, expected.values["malignancy"]]

    header, *rows = MANIFEST.read_text().splitlines()
    (tmp_path / "manifest.csv").write_text("\n".join([header, *(row for row in rows if "cube-0001-" in row)]))
    script = [sys.executable, ROOT / "scripts/recipe/build_data.py", root, tmp_path / "built"]
    subprocess.run([*script, "--manifest", tmp_path / "manifest.csv"], check=True)
    ours, theirs = (
        next(each for each in read_dataset(DataConfig(root=folder / "lidc")).records if each.id == "cube-0001-0").load()
        for folder in (tmp_path / "built", shared)
    )
    assert ours.scan.grid.matches(theirs.scan.grid)
    assert np.abs(ours.scan.hu.clip(-1024) - theirs.scan.hu).mean() < 16  # one step of the published values
    assert (
        2 * ((ours.labels > 0) & (theirs.labels > 0)).sum() / ((ours.labels > 0).sum() + (theirs.labels > 0).sum())
        > 0.95
    )
