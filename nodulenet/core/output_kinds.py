"""Every kind of output: its name, its files in a scan's folder, and its writer, which is imported only when used."""

from collections.abc import Collection
from dataclasses import dataclass
from importlib.util import find_spec

from nodulenet.base.errors import UsageError


@dataclass(frozen=True)
class OutputKind:
    files: tuple[str, ...]
    writer: str  # in nodulenet.reporting: a function of a `Result`, and of a path for each file
    is_default: bool = False
    needs: str | None = None


# In the order of writing: what shows warnings comes after what may add one.
KINDS = {
    "mask": OutputKind(("mask.nii.gz",), "nifti:write_mask", is_default=True),
    "lungs": OutputKind(("lungs.nii.gz",), "nifti:write_lungs"),
    "slicer": OutputKind(("nodules.mrk.json",), "slicer:write_markups"),
    "dicom": OutputKind(("seg.dcm", "sr.dcm"), "dicom_objects:write_dicom", needs="highdicom"),
    "csv": OutputKind(("predictions.csv",), "csv_table:write_csv", is_default=True),
    "html": OutputKind(("report.html",), "html_report:write_report", is_default=True),
    "json": OutputKind(("nodules.json",), "result:write_document", is_default=True),
}
DEFAULT_OUTPUTS = tuple(sorted(name for name, kind in KINDS.items() if kind.is_default))
RESULT_FILES = tuple(file for name, kind in KINDS.items() if name != "csv" for file in kind.files)
MARKER = ".nodulenet.json"
# What a results folder holds for all its scans together.
PREDICTIONS, STATUS, INDEX = *KINDS["csv"].files, "status.csv", "index.html"
REVIEW_LOG = "review.json"
REVIEWED = "reviewed"
FOLLOWUP_FILES = ("followup.json", "followup.csv", "followup.html")


def file_of(kind: str) -> str:
    return KINDS[kind].files[0]


def checked_outputs(write: Collection[str]) -> tuple[str, ...]:
    """The names in order, from a collection or from one text with commas."""
    names = sorted({name.strip().lower() for name in (write.split(",") if isinstance(write, str) else write)})
    for name in names:
        if name not in KINDS:
            raise UsageError(f"Cannot write '{name}'. Choose from {','.join(KINDS)}.")
        if (package := KINDS[name].needs) and find_spec(package) is None:
            raise UsageError(f"Writing {name} needs another package: pip install {package}")
    return tuple(names)
