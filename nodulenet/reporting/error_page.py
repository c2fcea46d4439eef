"""`lesions.csv`, and `errors.html`: where a model fails, in tables and in pictures."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nodulenet.core.about import NOTICE
from nodulenet.core.manifest import Manifest
from nodulenet.core.nodule import Nodule
from nodulenet.core.output_kinds import ERROR_PAGE, FROC_PLOT, LESION_TABLE
from nodulenet.core.scan import Scan
from nodulenet.evaluation.lesions import Lesion
from nodulenet.evaluation.roc import Roc
from nodulenet.io.csv_writer import write_table
from nodulenet.reporting.pages import render
from nodulenet.reporting.views import PIXELS, View, still_views

MOST_PICTURED = 40  # of the misses, and of the false marks
_SMALLEST_FIELD_MM = 60
_FIELD_OVER_LESION = 2
_POSITION_DECIMALS = 3
_COLUMNS = ("probability", "dice", "size_error_mm", "type", "lobe", "slice_step_mm")


class LesionPictures(NamedTuple):
    """A lesion or a false mark, with its views."""

    lesion: Lesion
    views: list[View]


def pictured(lesion: Lesion, scan: Scan, labels: np.ndarray | None) -> LesionPictures:
    """A miss has the reference's outline, and a false mark its own."""
    outline = lesion.mark if isinstance(lesion.mark, Nodule) else None
    if labels is not None and lesion.label is not None:
        outline = Nodule.from_mask(scan, labels == lesion.label, label=1)
    field_mm = max(_SMALLEST_FIELD_MM, _FIELD_OVER_LESION * (lesion.diameter_mm or 0))
    return LesionPictures(lesion, still_views(scan, lesion.center_mm, field_mm, outline))


def _write_lesions(path: Path, lesions: Sequence[Lesion]) -> None:
    header = ["seriesuid", "outcome", "coordX", "coordY", "coordZ", "diameter_mm", *_COLUMNS]
    own = list(dict.fromkeys(column for lesion in lesions for column in lesion.values))
    rows = [
        [
            *(lesion.scan_id, lesion.status, *np.round(lesion.center_mm, _POSITION_DECIMALS).tolist()),
            lesion.diameter_mm and round(lesion.diameter_mm, 2),
            *(getattr(lesion, column) for column in _COLUMNS),
            *map(lesion.values.get, own),
        ]
        for lesion in lesions
    ]
    write_table(path, [*header, *(f"given_{column}" if column in header else column for column in own)], rows)


def write_error_files(
    manifest: Manifest,
    lesions: Sequence[Lesion],
    summary: dict[str, Any],
    pictures: Sequence[LesionPictures],
    roc: Roc | None,
) -> None:
    """The page takes in the folder's `froc.png`."""
    with manifest.writing(LESION_TABLE) as partial:
        _write_lesions(partial, lesions)
    page = render(
        ERROR_PAGE,
        summary=summary,
        pictures=pictures,
        pixels=PIXELS,
        froc="data:image/png;base64," + base64.b64encode((manifest.folder / FROC_PLOT).read_bytes()).decode(),
        roc=list(zip(*roc)) if roc else None,
        notice=NOTICE,
    )
    manifest.write_text(ERROR_PAGE, page)
