"""The worklist's rows. Each is read again only when its files have changed."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from nodulenet.base.errors import NoduleNetError
from nodulenet.core.output_kinds import MARKER, REVIEW_LOG, STATUS, file_of
from nodulenet.reporting.cohort import FAILED, Outcome, index_row, listed_failures, read_outcome
from nodulenet.review.decisions import Review

_FILES = (file_of("json"), MARKER, REVIEW_LOG)


def _stamp(folder: str) -> tuple[int | None, ...]:
    times: list[int | None] = []
    for name in _FILES:
        try:
            times.append(os.stat(os.path.join(folder, name)).st_mtime_ns)
        except OSError:
            times.append(None)
    return tuple(times)


def _row(folder: Path, has_review: bool) -> dict[str, Any]:
    outcome = read_outcome(folder)
    progress = "not begun"
    if has_review and outcome.status != FAILED:
        try:
            review = Review.load(folder)
            outcome = Outcome.of_document(folder.name, review.reviewed().document())
            progress = review.progress
        except NoduleNetError as error:
            outcome = Outcome(folder.name, "", FAILED, [str(error)])
    link = None if outcome.status == FAILED else f"/view?scan={quote(folder.name, errors='replace')}"
    return index_row(outcome, link) | {"review": progress}


class Worklist:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._known: dict[str, tuple[object, dict[str, Any]]] = {}

    def rows(self) -> list[dict[str, Any]]:
        known = {}
        for entry in os.scandir(self.root):
            stamp = _stamp(entry.path)
            if any(stamp[:2]):
                before = self._known.get(entry.name)
                known[entry.name] = (
                    before if before and before[0] == stamp else (stamp, _row(Path(entry), bool(stamp[2])))
                )
        self._known = known
        failed = [index_row(each, None) for each in listed_failures(self.root / STATUS) if each.id not in known]
        return [known[name][1] for name in sorted(known)] + failed
