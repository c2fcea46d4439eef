"""Every kind of output: its name, its files in a scan's folder, and its writer, which is imported only when used."""

from collections.abc import Collection
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from nodulenet.core.errors import UsageError


@dataclass(frozen=True)
class OutputKind:
    """One choice of what to write."""

    files: tuple[str, ...]
    writer: str  # in nodulenet.reporting: a function of a `Result`, and of a path for each file
    is_default: bool = False
    package: str | None = None  # that it needs, and that may not be installed
    uses_scan: bool = False  # If not, the findings are enough.
    shows: str = "findings"  # or only their `outlines`, or the `anatomy`: what it is written again for


# In the order of writing: what shows warnings comes after what may add one.
KINDS = {
    "mask": OutputKind(("mask.nii.gz",), "nifti:write_mask", is_default=True, shows="outlines"),
    "lungs": OutputKind(("lungs.nii.gz",), "nifti:write_lungs", shows="anatomy"),
    "lobes": OutputKind(("lobes.nii.gz",), "nifti:write_lobes", shows="anatomy"),
    "slicer": OutputKind(("nodules.mrk.json", "nodules.seg.nrrd"), "slicer:write_slicer"),
    "embeddings": OutputKind(("embeddings.npz",), "embeddings:write_embeddings", uses_scan=True),
    "dicom": OutputKind(("seg.dcm", "sr.dcm"), "dicom.files:write_dicom", package="highdicom", uses_scan=True),
    "rtstruct": OutputKind(("rtstruct.dcm",), "dicom.files:write_rtstruct", package="highdicom", uses_scan=True),
    "csv": OutputKind(("predictions.csv",), "csv_table:write_csv", is_default=True),
    "text": OutputKind(("report.txt",), "report_text:write_report_text"),
    "html": OutputKind(("report.html",), "html_report:write_report", is_default=True, uses_scan=True),
    "json": OutputKind(("nodules.json",), "result:write_document", is_default=True),
}
DEFAULT_OUTPUTS = tuple(sorted(name for name, kind in KINDS.items() if kind.is_default))
RESULT_FILES = tuple(file for name, kind in KINDS.items() if name != "csv" for file in kind.files)
CASE_RECORD = ".nodulenet.json"
STATE = ".nodulenet"
DERIVED_RECORD = f"{STATE}/derived.json"
HIDDEN_FINDINGS = f"{STATE}/findings.json"  # stands in for a `nodules.json` that was not asked for
REVIEWED = "reviewed"
# What a results folder holds for all its scans together.
PREDICTIONS = KINDS["csv"].files[0]
STATUS = "status.csv"
INDEX = "index.html"
TABLES = (STATUS, PREDICTIONS, INDEX)
FOLLOWUP_JSON = "followup.json"
FOLLOWUP_CSV = "followup.csv"
FOLLOWUP_PAGE = "followup.html"
FOLLOWUP_FILES = (FOLLOWUP_JSON, FOLLOWUP_CSV, FOLLOWUP_PAGE)
# What `evaluate` writes.
EVALUATION_JSON = "evaluation.json"
FROC_PLOT = "froc.png"
EVALUATION_FILES = (EVALUATION_JSON, FROC_PLOT)
LESION_TABLE = "lesions.csv"
ERROR_PAGE = "errors.html"
ERROR_FILES = (LESION_TABLE, ERROR_PAGE)


def file_of(kind: str) -> str:
    """The name of a kind's first file."""
    return KINDS[kind].files[0]


def is_result(folder: Path) -> bool:
    """Whether a folder is one scan's among the results."""
    return (folder / file_of("json")).exists() or (folder / CASE_RECORD).exists()


def checked_outputs(write: Collection[str]) -> tuple[str, ...]:
    """The names in order, from a collection or from one text with commas."""
    names = sorted({name.strip().lower() for name in (write.split(",") if isinstance(write, str) else write)})
    for name in names:
        if name not in KINDS:
            raise UsageError(f"Cannot write '{name}'. Choose from {','.join(KINDS)}.")
        if (package := KINDS[name].package) and find_spec(package) is None:
            raise UsageError(f"Writing {name} needs another package: pip install {package}")
    return tuple(names)
