"""Reading a results folder as a user's script would, and deciding in it."""

import csv
import shutil

from nodulenet.reporting.results.folder import ResultsFolder
from nodulenet.review.acts import decide
from nodulenet.review.requests import Decision

FACTS = (".nodulenet.json", ".nodulenet-priors.json", "review.json", ".nodulenet/detection-*")


def table(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def outputs(root):
    """The bytes of every file that a user sees, by its path."""
    paths = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
    return {str(path): (root / path).read_bytes() for path in paths if not any(part[0] == "." for part in path.parts)}


def rebuilt(root, copy):
    """Another folder, derived from nothing but this one's facts."""
    for path in [*root.glob(".nodulenet/*/*"), *(path for name in FACTS for path in root.glob(f"*/{name}"))]:
        (copy / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy / path.relative_to(root))
    ResultsFolder(copy).derive()
    return copy


def items(root, name):
    """The largest first."""
    return sorted(ResultsFolder(root).conclusion(name).readable.items, key=lambda item: -item.nodule.diameter_mm)


def decided(root, name, action, derives=True, **content):
    results = ResultsFolder(root)
    decide(results, name, Decision(action=action, **content), "reader")
    if derives:
        results.derive()
