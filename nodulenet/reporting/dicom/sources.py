"""What a SEG or an SR takes from its CT, in a form that the standard allows, however the CT's own headers are."""

import copy
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_VR
from pydicom.uid import UID, CTImageStorage
from pydicom.valuerep import format_number_as_ds

from nodulenet.core.scan import Scan, uid_from
from nodulenet.io.dicom.files import text_of

_DATE = r"[12]\d{3}(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_ANY = r"[^\\]*"
_DECIMAL_PLACES = 8
_TEXT_VRS = ("SH", "LO", "ST", "LT", "UT", "UC")
_OUR_SIGNS = str.maketrans({"«": '"', "»": '"', "³": "3", "…": "..."})
# These must be present, though they may be empty. Anonymisers remove them, or write what is not allowed.
_IDENTITY = {
    # An accession number that is too long for the standard is still what the order is found by.
    **dict.fromkeys(("PatientID", "PatientName", "ReferringPhysicianName", "AccessionNumber", "StudyID"), _ANY),
    "PatientSex": "[MFO]",
    "PatientBirthDate": _DATE,
    "StudyDate": _DATE,
    "StudyTime": r"(\d\d){1,3}(\.\d+)?",
}
_NO_IDENTITY: dict[Any, Any] = dict.fromkeys(_IDENTITY, "")
_IF_PRESENT = ("IssuerOfPatientID", "StudyDescription")
_SHARED_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")


def _decimals(values: Iterable[float]) -> list[str]:
    return [format_number_as_ds(round(float(value), _DECIMAL_PLACES) + 0.0) for value in values]


def missing_uids(scan: Scan) -> list[str]:
    """The keywords of those that the scan lacks, and that are made up."""
    assert scan.dicom is not None
    return [keyword for keyword in (*_SHARED_UIDS, "SOPInstanceUID") if not scan.dicom.text(keyword)]


def _clean_slice(header: Dataset, scan: Scan, position: np.ndarray) -> Dataset:
    source = Dataset()
    grid = scan.grid
    source.file_meta = header.file_meta
    source.SOPClassUID = CTImageStorage
    source.Rows, source.Columns = (int(text_of(header, keyword)) for keyword in ("Rows", "Columns"))
    source.ImagePositionPatient = _decimals(position)
    source.ImageOrientationPatient = _decimals([*grid.axes[2], *grid.axes[1]])
    source.PixelSpacing = _decimals(grid.spacing[1:])
    source.SliceThickness = source.SpacingBetweenSlices = _decimals(grid.spacing[:1])[0]
    source.Modality = "CT"
    return source


def source_images(scan: Scan) -> list[Dataset]:
    """With the geometry that was read, and with no patient: `add_identity` puts that into what is made from them."""
    assert scan.dicom is not None
    headers = scan.dicom.headers
    grid = scan.grid
    if "PerFrameFunctionalGroupsSequence" in headers[0]:
        sources = copy.deepcopy(headers)
    else:
        regular = grid.origin + np.arange(len(headers))[:, None] * grid.steps[0]
        positions = scan.dicom.positions if scan.dicom.resampled else regular
        sources = [_clean_slice(header, scan, position) for header, position in zip(headers, positions)]
    shared = {keyword: scan.dicom.text(keyword) or uid_from(keyword, scan.reference) for keyword in _SHARED_UIDS}
    own = [text_of(header, "SOPInstanceUID") for header in headers]
    are_distinct = len(set(own) - {""}) == len(own)
    tags: dict[Any, Any] = {**shared, **_NO_IDENTITY, "SpecificCharacterSet": "ISO_IR 192"}
    for index, source in enumerate(sources):
        source.update(tags)
        source.pop("LossyImageCompression", None)  # highdicom would want its ratio too, which may be missing.
        source.SOPInstanceUID = own[index] if are_distinct else uid_from(index, scan.reference)
        # Parts may differ; highdicom allows no such.
        source.Rows = sources[0].Rows
        source.Columns = sources[0].Columns
    return sources


def bare_source(header: Dataset) -> Dataset:
    """Enough of any image for a report to name it."""
    source = Dataset()
    source.update(_NO_IDENTITY)
    source.SOPClassUID = UID(text_of(header, "SOPClassUID") or CTImageStorage)
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"):
        setattr(source, keyword, text_of(header, keyword) or uid_from(keyword, text_of(header, "SOPInstanceUID")))
    return source


def identity_of(header: Dataset) -> dict[str, str]:
    """The patient's and the study's, by keyword. What the standard does not allow there is empty."""
    # Not stripped: bytes of an undeclared character set may pass for white space.
    texts = {keyword: text_of(header, keyword) for keyword in (*_IDENTITY, *_IF_PRESENT)}
    texts |= {keyword: str(header.get(keyword)) for keyword in ("PatientName", "PatientID") if texts[keyword]}
    required = {
        keyword: texts[keyword] if re.fullmatch(form, texts[keyword]) else "" for keyword, form in _IDENTITY.items()
    }
    return required | {keyword: texts[keyword] for keyword in _IF_PRESENT if texts[keyword]}


def add_identity(dataset: Dataset, header: Dataset) -> None:
    """In UTF-8, which holds the text of every character set. Bytes of an undeclared one go out as they came."""
    identity = identity_of(header)
    if text_of(header, "SpecificCharacterSet") or all(text.isascii() for text in identity.values()):
        dataset.SpecificCharacterSet = "ISO_IR 192"
    else:
        dataset.pop("SpecificCharacterSet", None)
        for element in dataset.iterall():
            if element.VR in _TEXT_VRS and isinstance(element.value, str):
                element.value = element.value.translate(_OUR_SIGNS).encode("ascii", "replace").decode()
    for keyword, text in identity.items():
        dataset.add(DataElement(keyword, dictionary_VR(keyword), text, validation_mode=config.IGNORE))
