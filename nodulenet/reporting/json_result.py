"""`nodules.json`. docs/results.md describes each field."""

from dataclasses import fields
from typing import Any

from nodulenet import __version__
from nodulenet.findings import NOTICE, Findings, Nodule
from nodulenet.scan import Scan

SCHEMA_VERSION = 1


def nodule_record(nodule: Nodule) -> dict[str, Any]:
    return {field.name: getattr(nodule, field.name) for field in fields(nodule) if field.repr}


def result_document(scan: Scan, findings: Findings) -> dict[str, Any]:
    return {
        "schema_version": SCHEMA_VERSION,
        "notice": NOTICE,
        "package_version": __version__,
        "model_sha256": findings.model_sha256,
        "threshold": findings.threshold,
        "coordinate_system": "LPS",
        "input": {
            "id": scan.id,
            "path": scan.source,
            "series_uid": scan.dicom.series_uid if scan.dicom else None,
            "size": scan.grid.shape[::-1],
            "spacing_mm": scan.grid.spacing[::-1].tolist(),
            "origin_mm": scan.grid.origin.tolist(),
            "axes": scan.grid.axes[::-1].tolist(),
        },
        "warnings": findings.warnings,
        "notes": findings.notes,
        "nodules": [nodule_record(nodule) for nodule in findings],
    }
