"""Secondary Captures of the summary and of each finding, for viewers that show neither SEG nor SR."""

import textwrap
from collections.abc import Sequence
from typing import Any

import highdicom as hd
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from pydicom import Dataset

from nodulenet import NOTICE
from nodulenet.base.errors import own_words
from nodulenet.core.nodule import Nodule
from nodulenet.core.scan import AIR_HU, Scan
from nodulenet.reporting.dicom_objects import DicomObjects, remarks_on, remarks_on_exam
from nodulenet.reporting.views import PLANES, WINDOWS, field_for, sample, view_grid

_SIDE = 256
_WIDTH = 768
_MARGIN = 14
_LINE = 24
_LETTERS = 80
_MOST_PICTURED = 30
_MARK = (255, 196, 0)
_ALARM = (150, 20, 20)


def text_page(
    heading: str, lines: Sequence[str], is_alarm: bool = False, above: Image.Image | None = None
) -> Image.Image:
    """What a message quotes is left out: a viewer cannot anonymise pixels."""
    plain = [own_words(line).replace("«…»", "(see the report)") for line in lines]
    wrapped = [
        part for line in (*plain, "", NOTICE) for part in textwrap.wrap(line, _LETTERS, subsequent_indent="   ") or [""]
    ]
    top = above.height if above else 0
    page = Image.new("RGB", (_WIDTH, max(top + 70 + _LINE * len(wrapped), 512)), _ALARM if is_alarm else "black")
    if above:
        page.paste(above)
    draw = ImageDraw.Draw(page)
    draw.text((_MARGIN, top + _MARGIN), heading, "white" if is_alarm else _MARK, ImageFont.load_default(28))
    for index, line in enumerate(wrapped):
        draw.text((_MARGIN, top + 60 + _LINE * index), line, "white", ImageFont.load_default(18))
    return page


def _three_planes(scan: Scan, nodule: Nodule) -> Image.Image:
    strip = Image.new("RGB", (_WIDTH, _SIDE))
    (level, width) = WINDOWS["lung"]
    for index, (plane, (_, letters)) in enumerate(PLANES.items()):
        view = view_grid(scan, plane, nodule.center_mm, field_for(nodule), _SIDE)
        gray = ((sample(scan.hu, scan.grid, view, AIR_HU)[0] - level) / width + 0.5).clip(0, 1)
        picture = Image.fromarray((255 * gray).astype(np.uint8)).convert("RGB")
        inside = sample(nodule.mask, scan.grid.crop(nodule.mask_start, nodule.mask.shape), view, 0)[0] > 0.5
        picture.paste(_MARK, mask=Image.fromarray(inside).convert("L").filter(ImageFilter.FIND_EDGES))
        places = ((_SIDE / 2, 10), (_SIDE - 10, _SIDE / 2), (_SIDE / 2, _SIDE - 10), (10, _SIDE / 2))
        for letter, place in zip(letters, places):
            ImageDraw.Draw(picture).text(
                place, letter, "white", ImageFont.load_default(14), "mm", stroke_width=1, stroke_fill="black"
            )
        strip.paste(picture, (index * _SIDE, 0))
    return strip


def _in_a_line(nodule: Nodule) -> str:
    facts = [
        f"{nodule.mean_diameter_mm} mm",
        f"{nodule.volume_mm3} mm3",
        nodule.type,
        nodule.lung and f"{nodule.lung} lung",
    ]
    return ", ".join(filter(None, [*facts, f"slice {nodule.slice_number}", f"probability {nodule.probability:.2f}"]))


def as_capture(page: Image.Image, study_uid: str, series: dict[str, Any]) -> Dataset:
    capture = hd.sc.SCImage(np.asarray(page), "RGB", 8, "PATIENT", study_uid, patient_orientation=("L", "P"), **series)
    capture.PatientOrientation = []  # The library asks for one, and a page has none.
    capture.BodyPartExamined = "CHEST"
    capture.BurnedInAnnotation = "NO"
    return capture


def captures_of(objects: DicomObjects) -> list[Dataset]:
    scan = objects.scan
    findings = objects.findings
    lines = [
        *(f"Warning: {warning}" for warning in findings.warnings),
        *remarks_on_exam(findings),
        *(f"{nodule.label}. {_in_a_line(nodule)}" for nodule in findings),
        f"Findings that score under {findings.threshold:.3g} are not listed.",
    ]
    pages = [text_page(f"Lung nodules found: {len(findings)}" if len(findings) else "No nodule was found", lines)]
    for nodule in findings.nodules[:_MOST_PICTURED]:
        pages.append(
            text_page(
                f"Nodule {nodule.label}", [_in_a_line(nodule), *remarks_on(nodule)], above=_three_planes(scan, nodule)
            )
        )
    study_uid = objects.sources[0].StudyInstanceUID
    return [
        objects.finished(as_capture(page, study_uid, objects.new_series(9003, "Nodule pictures", number)))
        for number, page in enumerate(pages, 1)
    ]
