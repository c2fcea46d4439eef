"""The docs' examples run, their links lead somewhere, and their commands parse."""

import doctest
import importlib
import re
import shlex
import subprocess
import sys
from pkgutil import resolve_name

import pytest
from support.dicom import save, slices_of
from support.paths import ROOT

from nodulenet import __version__
from nodulenet.cli import _parse, main
from nodulenet.reporting.nifti import write_nifti

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def with_examples():
    slow = dict.fromkeys(["exported-models.md", "library.md"], pytest.mark.slow)
    pages = [page for page in PAGES if blocks(page, "python") and page.name != "export.md"]
    return [pytest.param(page, id=page.name, marks=slow.get(page.name, ())) for page in pages]


@pytest.mark.parametrize("page", with_examples())
def test_python_examples(page, tmp_path, monkeypatch, crop):
    monkeypatch.chdir(tmp_path)
    save(slices_of(crop.scan), tmp_path / "ct")
    names = {}
    for block in blocks(page, "python"):
        exec(block, names)


@pytest.mark.parametrize(
    "files",
    [
        pytest.param(["model.pt"], marks=pytest.mark.slow),
        pytest.param(["model.pt", "model.onnx", "model.pt2"], marks=pytest.mark.release),
    ],
)
def test_the_export_guide_has_an_example_for_each_format(files, tmp_path, monkeypatch, crop):
    monkeypatch.chdir(tmp_path)
    write_nifti(tmp_path / "ct.nii.gz", crop.scan.hu, crop.scan.grid)
    names = {}
    for file, block in zip(files, blocks(ROOT / "docs/export.md", "python")):
        assert main(["export", "-o", file, *["--findings"] * (file != "model.pt")]) == 0
        exec(block, names)
    assert len(names["found"]["center_mm"]) > 0


@pytest.mark.slow
def test_the_tutorial_runs(tmp_path):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(ROOT / "examples/tutorial.ipynb", 4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert (
        sum("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())) == 2
    )


def test_the_citation_is_of_this_version():
    assert f"\nversion: {__version__}\n" in (ROOT / "CITATION.cff").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_commands(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if command := re.match(r"(?:\.venv/bin/)?nodulenet (.*)", line):
            assert _parse(shlex.split(command[1], comments=True)).command


def test_docstring_examples():
    paths = [path for path in (ROOT / "nodulenet").rglob("*.py") if ">>>" in path.read_text(encoding="utf-8")]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in paths]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 5 and not any(result.failed for result in results)


@pytest.mark.parametrize("name", ["config", "cli"])
def test_generated_pages_are_current(name):
    made = subprocess.check_output([sys.executable, ROOT / f"scripts/{name}_reference.py"], text=True)
    assert made == (ROOT / f"docs/{name}.md").read_text(encoding="utf-8")


def test_every_name_in_the_manual_imports():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    names = set(re.findall(r"`(nodulenet\.(?!json|env|yaml|service)[\w.]+)", text))
    assert len(names) > 12 and all(resolve_name(name.rstrip(".")) for name in names)
