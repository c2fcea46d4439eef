"""A 3D lung-nodule detector for chest CT. Research software, not a medical device.

>>> from nodulenet import Detector, read_scan
>>> findings = Detector.load()(read_scan("ct/"))  # doctest: +SKIP
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nodulenet.base.errors import NoduleNetError
    from nodulenet.core.findings import Findings
    from nodulenet.core.nodule import Nodule
    from nodulenet.core.scan import Scan
    from nodulenet.followup.comparing import compare
    from nodulenet.inference.detector import Detector
    from nodulenet.io.scans import read_scan

__version__ = "0.4.0"
NOTICE = "Research software, not a medical device. Not for clinical decisions."
__all__ = ["Detector", "Findings", "Nodule", "NoduleNetError", "Scan", "compare", "read_scan"]

# Imported on first use, so that `nodulenet --help` needs no torch and `nodulenet.ops` nothing else.
_HOMES = {
    "Detector": "inference.detector",
    "Findings": "core.findings",
    "Nodule": "core.nodule",
    "NoduleNetError": "base.errors",
    "Scan": "core.scan",
    "compare": "followup.comparing",
    "read_scan": "io.scans",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nodulenet' has no attribute {name!r}")
    return getattr(import_module(f"nodulenet.{_HOMES[name]}"), name)
