import graphlib
import subprocess
import sys

import grimp
import pytest
from support.paths import RELEASE_1, ROOT


def test_no_import_runs_in_a_circle():
    """`make lint` checks the layers. The package's own `__init__` imports nothing until a name is used."""
    graph = grimp.build_graph("nodulenet", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) - {name} for name in graph.modules - {"nodulenet"}}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 200


@pytest.mark.slow
def test_a_plain_prediction_imports_nothing_slow_that_it_does_not_use():
    code = "import sys, nodulenet.batch; print({'scipy.ndimage', 'scipy.linalg', 'SimpleITK'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.slow
def test_reading_and_reporting_need_no_torch(tmp_path):
    modules = [
        path for package in ("io", "reporting", "review") for path in (ROOT / "nodulenet" / package).rglob("*.py")
    ]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in modules]
    code = f"""
import sys, importlib
sys.modules["torch"] = None
for name in {names}:
    importlib.import_module(name)
from nodulenet import Findings, read_scan
from nodulenet.cli import main
from nodulenet.reporting.outputs import write_results
findings = Findings.load("results/chest")
write_results(sys.argv[1] + "/chest", read_scan("chest.nii.gz"), findings, "csv,json,mask,html,slicer")
sys.exit(main(["collect", sys.argv[1]]))
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=RELEASE_1, check=True)
    assert (tmp_path / "index.html").exists() and (tmp_path / "chest/report.html").exists()
