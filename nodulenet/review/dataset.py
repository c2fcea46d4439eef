"""From reviews to a training set, with a config that fine-tunes on it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from nodulenet.core.config import CONFIG_VERSION
from nodulenet.core.errors import DataError, NoduleNetError, UsageError, listing
from nodulenet.core.files import StrPath, make_output_folder, write_text
from nodulenet.core.nodule import Nodule
from nodulenet.core.scan import Scan
from nodulenet.io.csv_writer import write_table
from nodulenet.io.marks import POSITION_COLUMNS
from nodulenet.io.yaml_text import yaml_text
from nodulenet.reporting.nifti import write_nifti
from nodulenet.reporting.results.folder import ResultsFolder
from nodulenet.reporting.results.reading import Reading, Verdict

_VALIDATION_SHARE = 0.25
_NODULES = (Verdict.ACCEPTED, Verdict.ADDED)
_TABLES = {
    "annotations.csv": _NODULES,
    "annotations_rejected.csv": (Verdict.REJECTED,),
    "annotations_excluded.csv": (Verdict.UNDECIDED,),
}
_FINE_TUNING = {
    "steps": 400,
    "learning_rate": 3e-4,
    "roi_start": 0.0,
    "mask_start": 0.0,
    "mine_every": 200,
    "validate_every": 400,
    "keep": "last",
}


@dataclass(frozen=True)
class Summary:
    """What `make_dataset` wrote."""

    config: Path
    splits: dict[str, str]  # by scan
    warnings: list[str]


def _digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:12]


def _write_volumes(folder: Path, scan: Scan, reading: Reading) -> None:
    """NIfTI holds no header of the patient's."""
    write_nifti(folder / "images" / f"{scan.id}.nii.gz", scan.hu, scan.grid)
    outlined = [nodule for nodule in reading.with_verdict(*_NODULES) if nodule.mask.size]
    if outlined:
        labels = reading.findings.with_nodules(outlined).instance_mask()
        write_nifti(folder / "masks" / f"{scan.id}.nii.gz", labels, scan.grid)


def _splits(patients: dict[str, str]) -> dict[str, str]:
    ordered = sorted(set(patients.values()), key=_digest)
    held_out = set(ordered[: max(1, round(_VALIDATION_SHARE * len(ordered)))] if len(ordered) > 1 else ())
    return {name: "val" if patient in held_out else "train" for name, patient in patients.items()}


def _row(name: str, nodule: Nodule) -> tuple[object, ...]:
    return name, *nodule.center_mm, nodule.diameter_mm, nodule.label, nodule.type


def make_dataset(results: StrPath, output: StrPath, model: StrPath | None = None) -> Summary:
    """Turns reviews into a training set, with a config that fine-tunes on it.

    Accepted and added findings are nodules, rejected ones are hard negatives, and undecided ones are ignored.

    Args:
        results: A results folder with reviews.
        output: A new or empty folder.
        model: The model file that the config fine-tunes. The default is the bundled model.

    Returns:
        The config's path, each scan's split, and warnings.
    """
    store = ResultsFolder(Path(results))
    folder = Path(output)
    if folder.is_dir() and any(folder.iterdir()):
        raise UsageError(
            f"{folder}: it is not empty, and an old data set must not mix with a new one. Choose another path.", "-o"
        )
    make_output_folder(folder)
    reviews: dict[str, Reading] = {}
    patients = {}
    nameless = []
    warnings = []
    store.upgrade()
    for patient in store.catalogue.patients():
        for name in (entry.case.name for entry in patient.entries if entry.case.has_log):
            try:
                conclusion = store.conclusion(name)
                if not conclusion.readable.decisions:
                    continue
                scan = store.resources.scan(conclusion.facts)
            except (NoduleNetError, LookupError) as error:
                warnings.append(f"{name} is left out: {error}")
                continue
            _write_volumes(folder, scan, conclusion.readable)
            reviews[name] = conclusion.readable
            stated = [
                entry.record.input for entry in patient.entries if entry.record and entry.record.input.has_patient
            ]
            if not stated and len(patient.entries) == 1:
                nameless.append(name)
            patients[name] = "p" + _digest(stated[0].patient if stated else patient.names[0])
    if not reviews:
        raise DataError(" ".join([f"{store.root} contains no reviewed scan that can be read.", *warnings]))
    if nameless:
        warnings.append(
            f"These scans have no patient id, so each is treated as a separate patient: {listing(nameless)}. "
            "If that is wrong, correct cases.csv."
        )
    if len(set(patients.values())) < 2:
        warnings.append(
            "All scans are of one patient, so none is left to validate on. Review another's before training."
        )

    splits = _splits(patients)
    cases = [
        (name, patients[name], splits[name], "no" if review.sign_off else "yes") for name, review in reviews.items()
    ]
    write_table(folder / "cases.csv", ("seriesuid", "patient", "split", "partly_labelled"), cases)
    for table, verdicts in _TABLES.items():
        rows = [_row(name, nodule) for name, review in reviews.items() for nodule in review.with_verdict(*verdicts)]
        write_table(folder / table, (*POSITION_COLUMNS, "diameter_mm", "label", "type"), rows)
    start = str(Path(model).resolve()) if model else "bundled"
    config = {"version": CONFIG_VERSION, "data": {"root": "."}, "train": {"init_from": start, **_FINE_TUNING}}
    write_text(folder / "config.yaml", yaml_text(config))
    return Summary(folder / "config.yaml", splits, warnings)
