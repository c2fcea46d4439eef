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

from nodulenet.cli import _parse

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def with_examples():
    slow = dict.fromkeys(["export.md", "library.md"], pytest.mark.slow)
    return [pytest.param(page, id=page.name, marks=slow.get(page.name, ())) for page in PAGES if blocks(page, "python")]


@pytest.mark.parametrize("page", with_examples())
def test_python_examples(page, tmp_path, monkeypatch, crop):
    monkeypatch.chdir(tmp_path)
    save(slices_of(crop.scan), tmp_path / "ct")
    names = {}
    for block in blocks(page, "python"):
        exec(block, names)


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


def test_the_config_reference_is_current():
    made = subprocess.check_output([sys.executable, ROOT / "scripts/config_reference.py"], text=True)
    assert made == (ROOT / "docs/config.md").read_text(encoding="utf-8")


def test_every_name_in_the_manual_imports():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    names = set(re.findall(r"`(nodulenet\.(?!json|env|yaml|service)[\w.]+)", text))
    assert len(names) > 12 and all(resolve_name(name.rstrip(".")) for name in names)
