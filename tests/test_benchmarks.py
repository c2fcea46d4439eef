"""Every benchmark runs once, at a tiny size, so that none rots. No time is judged."""

import runpy
import shutil
import sys

import numpy as np
import pytest
from support.paths import CONFIGS, ROOT
from support.scans import write_scan

from nodulenet.core.phantom import make_phantom

pytestmark = pytest.mark.release
FOLDER = ROOT / "scripts/benchmarks"
# Each one's arguments, and the start of the last figure that it prints.
RUNS = {
    "anatomy": ("{chest}", "half of a scan"),
    "calcification": ("{data}", "rated as likely malignant"),
    "clinic": ("{data}", "outside the body"),
    "compilers": (f"{ROOT}/nodulenet/ops/libnodulenet_cpu.so --rounds 1", "geometric mean"),
    "exports": ("{crop} --formats native --findings --rounds 1", "native:"),
    "followup": ("{data} --tiny", "beyond detection"),
    "hard_places": ("{data} --tiny", "8 mm, diaphragm"),
    "learning": ("--tiny", "after:"),
    "model": ("{data} --robustness", "the proposal stage alone"),
    "node": ("{chest} --tiny", "GB in all"),
    "ops": ("--tiny", "NMS of"),
    "precision": ("{data}", "volume, as a share"),
    "predict": ("{chest} --tiny", "a warm call"),
    "recompute": (f"--config {CONFIGS}/smoke.yaml --segments 2 --steps 1", "s = 2"),
    "review": ("{chest} --tiny", "after "),
    "sizes": ("{data} --tiny", "solid cores"),
    "store": ("--scans 3", "0 files written"),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("benchmarks")
    phantoms = {
        "chest": make_phantom(3, (14, 9), (130, 150, 220), (2.5, 1.2, 1.1)),
        "crop": make_phantom(2, (7,), (48, 60, 90), (1.25, 0.8, 1.2)),
    }
    rows = ["seriesuid,coordX,coordY,coordZ,diameter_mm,label,type"]
    for name, phantom in phantoms.items():
        write_scan(root / f"images/{name}.nii", phantom.scan)
        write_scan(root / f"masks/{name}.nii", phantom.scan, phantom.labels)
        for label, ((x, y, z), size) in enumerate(zip(phantom.centers_mm, phantom.diameters_mm), 1):
            rows.append(f"{name},{x},{y},{z},{size},{label},solid")
    chest = phantoms["chest"].scan
    z, y, x = np.ogrid[tuple(slice(-0.5, 0.5, side * 1j) for side in chest.hu.shape)]
    is_lung = (z / 0.44) ** 2 + (y / 0.33) ** 2 + ((np.abs(x) - 0.22) / 0.17) ** 2 < 1
    write_scan(root / "lungs/chest.nii.gz", chest, (is_lung * np.where(x > 0, 3, 4)).astype(np.uint8))
    (root / "annotations.csv").write_text("\n".join(rows))
    (root / "cases.csv").write_text("seriesuid,split\nchest,val\ncrop,val")
    return {"data": root, **{name: root / f"images/{name}.nii" for name in phantoms}}


def test_none_is_left_out():
    assert {path.stem for path in FOLDER.glob("*.py")} == {*RUNS, "timing", "stages"}


@pytest.mark.parametrize("name", RUNS)
def test_it_runs_to_its_end(name, inputs, monkeypatch, capsys):
    if name == "node" and not (shutil.which("storescu") and shutil.which("Orthanc", path="/usr/sbin:/usr/bin")):
        pytest.skip("it needs DCMTK and Orthanc")
    arguments, last_figure = RUNS[name]
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr("nodulenet.allocator.keep_freed_memory", lambda: None)
    monkeypatch.setattr(sys, "argv", [name, *(word.format(**inputs) for word in arguments.split())])
    runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    assert last_figure in capsys.readouterr().out
