"""The model card's figures on clinical scans: their listed tumours, their other marks, and lungs outside the body.

Each tumour is marked as seen if the model learnt from its scan. Only the others say what to expect of a new patient.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from hard_places import LEAST_SHARE_OF_DIAMETER
from model import marks
from scipy import ndimage

from nodulenet import Detector, Nodule, Scan, read_scan
from nodulenet.allocator import keep_freed_memory
from nodulenet.core.config import DataConfig
from nodulenet.evaluation.froc import hits
from nodulenet.io.datasets import read_dataset

BODY_FROM_HU = -500
FOAM_HU = -850
FOAM_MM = 80


def dice(nodule: Nodule, truth: np.ndarray) -> float:
    return 2 * truth[nodule.mask_region][nodule.mask].sum() / (truth.sum() + nodule.mask.sum())


def show_tumours(detector: Detector, folder: Path) -> None:
    others = []
    for record in read_dataset(DataConfig(root=folder)).records:
        case = record.load()
        findings = detector(case.scan)
        is_hit = hits(marks(findings), case.nodules)
        others.append(int((~is_hit.any(1)).sum()))
        for truth, own in zip(case.nodules, is_hit.T):
            least_mm = LEAST_SHARE_OF_DIAMETER * truth.diameter_mm
            found = next((each for each, hit in zip(findings, own) if hit and each.diameter_mm >= least_mm), None)
            said = [f"{found.diameter_mm:.1f} mm at {found.probability:.2f}" if found else "missed"]
            if truth.label is not None:
                at_point = next(iter(detector.measure(case.scan, [truth.center_mm])), None)
                for name, nodule in (("Dice", found), ("at its centre", at_point)):
                    said.append(f"{name} {dice(nodule, case.labels == truth.label) if nodule else 0:.2f}")
            seen = "seen" if case.scan.reference in detector.model.card.cases_seen else "unseen"
            print(f"{record.id}, {seen}, {truth.diameter_mm:.1f} mm: {', '.join(said)}", flush=True)
    print(f"other marks: {np.mean(others):.1f} a scan")


def body_of(axial: Scan) -> np.ndarray:
    """The largest thing that is denser than lung and thicker than a table's shell, with all between its two sides."""
    in_plane = np.ones((1, 3, 3), bool)
    parts, _ = ndimage.label(ndimage.binary_opening(axial.hu > BODY_FROM_HU, in_plane))
    tissue = ndimage.binary_dilation(parts == np.bincount(parts.ravel())[1:].argmax() + 1, in_plane)
    body = np.zeros_like(tissue)
    for axis in (1, 2):
        counts = tissue.cumsum(axis)
        body |= (counts > 0) & (counts - tissue < counts.max(axis, keepdims=True))
    return body


def on_foam(axial: Scan, body: np.ndarray) -> Scan:
    near = ndimage.maximum_filter(body, (1, *np.ceil(FOAM_MM / axial.grid.spacing[1:]).astype(int)))
    is_behind = np.arange(body.shape[1])[:, None] > ndimage.center_of_mass(body)[1]
    return replace(axial, hu=np.where(near & is_behind & ~body, np.maximum(axial.hu, FOAM_HU), axial.hu))


def show_outside_body(detector: Detector, folder: Path) -> None:
    lung_ml = []
    marked = 0
    for path in sorted(folder.iterdir()):
        axial = read_scan(path).axial()
        body = body_of(axial)
        for scan in (axial, on_foam(axial, body)):
            findings = detector(scan)
            lung_ml.append(((findings.lung_mask() > 0) & ~body).sum() * scan.grid.voxel_volume / 1000)
            marked += sum(not body[tuple(scan.grid.to_voxels(each.center_mm).astype(int))] for each in findings)
    print(f"outside the body, with and without foam: up to {max(lung_ml):.1f} mL, {marked} marks")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="a LUNA16-style folder; its uncut/, or else its images/, shows the table"
    )
    parser.add_argument("--model", type=Path, help="a model file")
    args = parser.parse_args()
    keep_freed_memory()
    detector = Detector.load(args.model)
    show_tumours(detector, args.data)
    show_outside_body(detector, args.data / ("uncut" if (args.data / "uncut").is_dir() else "images"))
