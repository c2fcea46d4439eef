"""What every writer is given. A writer may return a note, such as why its output does not exist for this result."""

from dataclasses import dataclass
from pathlib import Path

from nodulenet.base.files import write_json
from nodulenet.core.findings import Findings
from nodulenet.core.scan import Scan


@dataclass(frozen=True)
class Result:
    scan: Scan
    findings: Findings
    identify: bool = False


def write_document(result: Result, path: Path) -> None:
    write_json(path, result.findings.document())
