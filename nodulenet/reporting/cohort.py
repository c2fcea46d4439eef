"""Bringing a whole results folder up to date."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nodulenet.core.errors import DataError
from nodulenet.core.files import StrPath, locked
from nodulenet.core.output_kinds import TABLES
from nodulenet.reporting.outcome import Outcome
from nodulenet.reporting.results.folder import ResultsFolder
from nodulenet.reporting.results.folder_outputs import ListedScan


def _outcomes_of(listed: Sequence[ListedScan]) -> list[Outcome]:
    """In the model's view. One whose case is damaged, or lacks a file, has that as its `error`."""
    return [
        replace(each.found.outcome, error=DataError(" ".join(each.derived.problems)))
        if each.derived and each.derived.problems
        else each.found.outcome
        for each in listed
    ]


def collect(folder: StrPath) -> list[Outcome]:
    """Brings a results folder up to date, with both tables and `index.html`, whichever command or release wrote it.

    Args:
        folder: The results folder.

    Returns:
        An outcome for each scan, by name.
    """
    results = ResultsFolder(Path(folder))
    results.manifest.check_free(TABLES)
    with locked(results.root):
        derivation = results.derive(with_predictions=True)
    if not derivation.listed:
        raise DataError(f"{folder}: it holds no results. Give the folder that has one for each scan.")
    if derivation.table_problems:
        raise DataError(" ".join(derivation.table_problems))
    if results.root == Path(folder):
        return _outcomes_of(derivation.listed)
    return [each.derived.decided.outcome for each in derivation.listed if each.derived and each.derived.decided]
