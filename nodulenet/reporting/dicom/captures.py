"""The summary and each finding as pictures and as a PDF, for viewers that show neither SEG nor SR."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

import highdicom as hd
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from pydicom import Dataset
from pydicom.uid import EncapsulatedPDFStorage

from nodulenet.core.about import NOTICE
from nodulenet.core.errors import own_words
from nodulenet.core.nodule import Nodule
from nodulenet.core.scan import AIR_HU, Scan
from nodulenet.reporting.dicom.report import REPLACES
from nodulenet.reporting.dicom.series import DicomResult, SeriesNumber, item
from nodulenet.reporting.remarks import by_importance, headline, remarks_on, remarks_on_exam
from nodulenet.reporting.report_text import report_text
from nodulenet.reporting.views import PLANES, WINDOWS, field_for, sample, view_grid

# In pixels.
_SIDE = 256
_WIDTH = _SIDE * len(PLANES)
_LEAST_HEIGHT = 512
_MARGIN = 14
_HEADING = 60
_LINE = 24
_HEADING_FONT = 28
_TEXT_FONT = 18
_LETTER_FONT = 14
_LETTER_INSET = 10

_LETTERS_A_LINE = 80
_MOST_PICTURED = 30
_MARK = (255, 196, 0)
_ALARM = (150, 20, 20)
_PDF_DOTS_AN_INCH = 96


def text_page(
    heading: str, lines: Sequence[str], is_alarm: bool = False, above: Image.Image | None = None
) -> Image.Image:
    """What a message quotes is left out: a viewer cannot anonymise pixels."""
    plain = [own_words(line).replace("«…»", "(see the report)").replace("³", "3") for line in (*lines, "", NOTICE)]
    wrapped = [part for line in plain for part in textwrap.wrap(line, _LETTERS_A_LINE, subsequent_indent="   ") or [""]]
    top = above.height if above else 0
    height = max(top + _HEADING + _LINE * len(wrapped) + _MARGIN, _LEAST_HEIGHT)
    page = Image.new("RGB", (_WIDTH, height), _ALARM if is_alarm else "black")
    if above:
        page.paste(above)
    draw = ImageDraw.Draw(page)
    draw.text((_MARGIN, top + _MARGIN), heading, "white" if is_alarm else _MARK, ImageFont.load_default(_HEADING_FONT))
    for index, line in enumerate(wrapped):
        draw.text((_MARGIN, top + _HEADING + _LINE * index), line, "white", ImageFont.load_default(_TEXT_FONT))
    return page


def _three_planes(scan: Scan, nodule: Nodule) -> Image.Image:
    strip = Image.new("RGB", (_WIDTH, _SIDE))
    level, width = WINDOWS["lung"]
    middle = _SIDE / 2
    far = _SIDE - _LETTER_INSET
    places = ((middle, _LETTER_INSET), (far, middle), (middle, far), (_LETTER_INSET, middle))
    font = ImageFont.load_default(_LETTER_FONT)
    for index, (name, plane) in enumerate(PLANES.items()):
        view = view_grid(scan, name, nodule.center_mm, field_for(nodule), _SIDE)
        gray = ((sample(scan.hu, scan.grid, view, AIR_HU)[0] - level) / width + 0.5).clip(0, 1)
        picture = Image.fromarray((255 * gray).astype(np.uint8)).convert("RGB")
        inside = sample(nodule.mask, scan.grid.crop(nodule.mask_start, nodule.mask.shape), view, 0)[0] > 0.5
        picture.paste(_MARK, mask=Image.fromarray(inside).convert("L").filter(ImageFilter.FIND_EDGES))
        for letter, place in zip(plane.letters, places):
            ImageDraw.Draw(picture).text(place, letter, "white", font, "mm", stroke_width=1, stroke_fill="black")
        strip.paste(picture, (index * _SIDE, 0))
    return strip


def _in_a_line(nodule: Nodule) -> str:
    sizes = [f"{nodule.mean_diameter_mm} mm", f"{nodule.volume_mm3} mm3"]
    facts = [*sizes, nodule.type, nodule.site, f"slice {nodule.slice_number}", f"probability {nodule.probability:.2f}"]
    return ", ".join(filter(None, facts))


def _nodule_pages(result: DicomResult) -> list[Image.Image]:
    return [
        text_page(f"Nodule {each.label}", [_in_a_line(each), *remarks_on(each)], above=_three_planes(result.scan, each))
        for each in by_importance(result.findings)[:_MOST_PICTURED]
    ]


def as_capture(page: Image.Image, study_uid: str, series: dict[str, Any]) -> Dataset:
    """A Secondary Capture of a page. `series` is what `new_series` gives."""
    capture = hd.sc.SCImage(np.asarray(page), "RGB", 8, "PATIENT", study_uid, patient_orientation=("L", "P"), **series)
    capture.PatientOrientation = []  # The library asks for one, and a page has none.
    capture.BodyPartExamined = "CHEST"
    capture.BurnedInAnnotation = "NO"
    return capture


def captures_of(result: DicomResult) -> list[Dataset]:
    """The summary, and then three planes of each of the most important findings."""
    findings = result.findings
    lines = [
        *([REPLACES] if result.predecessor else []),
        *(f"Warning: {warning}" for warning in findings.warnings),
        *remarks_on_exam(findings),
        *(f"{nodule.label}. {_in_a_line(nodule)}" for nodule in by_importance(findings)),
        f"Findings that score under {findings.threshold:.3g} are not listed.",
    ]
    captures = []
    for number, page in enumerate([text_page(headline(findings), lines), *_nodule_pages(result)], 1):
        series = result.new_series(SeriesNumber.PICTURES, "Nodule pictures", number)
        captures.append(result.finished(as_capture(page, result.study_uid, series)))
    return captures


def pdf_of(result: DicomResult) -> Dataset:
    """The report's text, and then the findings' pages."""
    lines = report_text(result.findings).removesuffix(f"\n{NOTICE}\n").splitlines()
    first = text_page("Lung nodule report", [REPLACES, "", *lines] if result.predecessor else lines)
    content = io.BytesIO()
    first.save(
        content, "PDF", save_all=True, append_images=_nodule_pages(result), resolution=_PDF_DOTS_AN_INCH, quality=92
    )
    dataset = result.new_object(EncapsulatedPDFStorage, "DOC", SeriesNumber.PDF, "Nodule report as PDF")
    dataset.update(
        item(
            ConversionType="WSD",
            ContentDate=dataset.InstanceCreationDate,
            ContentTime=dataset.InstanceCreationTime,
            AcquisitionDateTime="",
            BurnedInAnnotation="NO",
            DocumentTitle="Lung nodule report (research, not for clinical use)",
            ConceptNameCodeSequence=[],
            MIMETypeOfEncapsulatedDocument="application/pdf",
            EncapsulatedDocument=content.getvalue() + bytes(content.tell() % 2),
            EncapsulatedDocumentLength=content.tell(),
        )
    )
    return result.finished(dataset)
