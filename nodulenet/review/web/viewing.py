"""What the pages are told of scans. Voxels are in axial order: z, y, x, nearest to LPS."""

import base64
from typing import Any
from urllib.parse import quote

import numpy as np

from nodulenet.core.nodule import Nodule
from nodulenet.core.scan import Grid, Scan
from nodulenet.reporting.outcome import Status
from nodulenet.reporting.remarks import by_importance
from nodulenet.reporting.report_text import report_text
from nodulenet.reporting.results.conclusions import Conclusion, Prior
from nodulenet.reporting.results.folder_outputs import ListedScan
from nodulenet.reporting.results.reading import Item, Verdict
from nodulenet.reporting.tables import patient_of
from nodulenet.review.acts import basis_of
from nodulenet.review.recalling import Reader, recallable_findings, to_redo, to_undo

_INT16 = np.iinfo(np.int16)


def worklist_row(listed: ListedScan) -> dict[str, Any]:
    """With a link to the viewer, if it has a result."""
    has_result = listed.has_result and listed.row["status"] != Status.FAILED
    return listed.row | {"link": f"/view?scan={quote(listed.name, errors='replace')}" if has_result else None}


def outlined(nodule: Nodule, grid: Grid) -> dict[str, Any]:
    """Its record, with its mask in axial order, and its attributes as pages show them."""
    corners = grid.axial().to_voxels(grid.to_world(np.cumsum([nodule.mask_start, nodule.mask.shape], 0)))
    mask = grid.to_axial(nodule.mask)
    packed = {
        "start": corners.min(0).round().astype(int).tolist(),
        "shape": mask.shape,
        "bits": base64.b64encode(np.packbits(mask).tobytes()).decode(),
    }
    shown = [
        (attribute.label, attribute.in_words(value))
        for attribute, value in nodule.facts()
        if attribute.is_shown and value is not None
    ]
    return nodule.record() | {"mask": packed, "site": nodule.site, "shown": shown}


def _item(item: Item, concluded: Nodule, grid: Grid) -> dict[str, Any]:
    decided = {"verdict": item.verdict, "comment": item.comment, "who": item.who, "when": item.when}
    return outlined(concluded, grid) | decided | {"is_unseen": item.is_unseen}


def _prior(prior: Prior) -> dict[str, Any]:
    return {"id": prior.name, "date": prior.day.isoformat(), "landmarks": prior.landmarks, "matches": prior.matches}


def described(conclusion: Conclusion, reader: Reader) -> dict[str, Any]:
    """A scan's geometry, and its findings as the decisions leave them; the ones that matter most come first."""
    reading = conclusion.readable
    findings = conclusion.read
    concluded = {nodule.id: nodule for nodule in findings}
    # By the model's findings, so that no decision moves a finding in the list.
    ranks = {nodule.label: rank for rank, nodule in enumerate(by_importance(conclusion.found))}
    items = sorted(reading.items, key=lambda item: ranks.get(item.nodule.label, len(ranks)))
    last = next(reversed(reading.decisions), None)
    return {
        "id": conclusion.facts.case.name,
        "reference": findings.source.get("reference"),
        "patient": patient_of(findings.source),
        "date": conclusion.day.isoformat() if conclusion.day else findings.source.get("study_date"),
        "grid": dict(zip(("shape", "origin", "steps"), findings.grid.axial().as_lists())),
        "items": [_item(item, concluded.get(item.nodule.id, item.nodule), findings.grid) for item in items],
        "warnings": (*findings.since_review, *findings.warnings),
        "assessment": findings.assessment,
        "progress": reading.progress,
        "last": last and {"number": last.number, "action": last.action, "who": last.who},
        "prior": conclusion.prior and _prior(conclusion.prior),
        "comparison": findings.comparison,
        "report": report_text(findings),
        "undecided": len(reading.with_verdict(Verdict.UNDECIDED)),
        "is_outdated": conclusion.is_outdated,
        "can_undo": to_undo(reading.log, reader) is not None,
        "can_redo": to_redo(reading.log, reader) is not None,
        "recallable": recallable_findings(reading.log, reader),
        "added": {event.request: event.nodule.id for event in reading.log if event.action == "add" and event.request},
        "events": len(reading.log),
        "basis": basis_of(conclusion),
    }


def slice_numbers(scan: Scan) -> list[int]:
    """For each axial plane, the number that reports give it."""
    axial = scan.grid.axial()
    _, rows, columns = axial.shape
    return [scan.slice_number(axial.to_world([index + 0.5, rows / 2, columns / 2])) for index in range(axial.shape[0])]


def plane_of(scan: Scan, axis: int, index: int, slab_mm: float, with_depths: bool) -> bytes:
    """Little-endian 16-bit HU of a plane, or of the maximum through a slab around it.

    `with_depths` adds as many numbers again: the index of the plane that each maximum lies in.
    """
    axial = scan.axial()
    if index >= axial.grid.shape[axis]:
        raise LookupError("There is no such plane.")
    reach = int(slab_mm / 2 / axial.grid.spacing[axis] + 0.5)
    first = max(index - reach, 0)
    planes = np.moveaxis(axial.hu, axis, 0)[first : index + reach + 1]
    layers = [planes.max(0).clip(_INT16.min, _INT16.max).round()]
    if with_depths:
        layers.append(first + planes.argmax(0))
    return np.array(layers, "<i2").tobytes()
