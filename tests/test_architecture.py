import ast
import subprocess
import sys

from support.paths import RELEASE_1, ROOT

# A module imports only from itself and from those before it.
LAYERS = [
    *("base", "core", "assessment", "ops", "model", "pipeline", "io", "datasets", "inference", "followup"),
    *("evaluation", "reporting", "results", "review", "training", "export", "diagnostics", "jobs", "web", "service"),
    *("cli", "allocator", "batch", "comparison", "__main__"),
]
# Released names, which stay where their manual gave them.
FRONT_DOORS = [("findings.py", "core", "results"), ("cohort.py", "reporting", "results")]
TENSORS_ONLY = {"ops": {"ops"}, "model": {"ops", "model", "core", "base"}}
TENSORS_ONLY["pipeline"] = TENSORS_ONLY["model"] | {"pipeline"}


def imports():
    for path in (ROOT / "nodulenet").rglob("*.py"):
        layer = path.relative_to(ROOT / "nodulenet").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if layer != "__init__" else ():
            if isinstance(node, ast.ImportFrom | ast.Import):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for parts in ((prefix + alias.name).split(".") for alias in node.names):
                    if parts[0] == "nodulenet" and parts[1] not in ("__version__", "NOTICE"):
                        yield path.name, layer, parts[1]


def test_imports_run_one_way():
    found = list(imports())
    assert len(found) > 100
    assert {edge for edge in found if LAYERS.index(edge[2]) > LAYERS.index(edge[1])} == set(FRONT_DOORS)
    assert [edge for edge in found if edge[2] not in TENSORS_ONLY.get(edge[1], LAYERS)] == []


def test_a_plain_prediction_imports_nothing_slow_that_it_does_not_use():
    code = "import sys, nodulenet.jobs.batch; print({'scipy.ndimage', 'scipy.linalg', 'SimpleITK'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_reading_and_reporting_need_no_torch(tmp_path):
    modules = [
        path for room in ("io", "reporting", "results", "review") for path in (ROOT / "nodulenet" / room).rglob("*.py")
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
