"""A 3D lung-nodule detector for chest CT. Research software, not a medical device.

>>> from nodulenet import Detector, read_scan
>>> findings = Detector.load()(read_scan("ct/"))  # doctest: +SKIP
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nodulenet.core.about import NOTICE, __version__

if TYPE_CHECKING:
    from nodulenet.core.errors import NoduleNetError
    from nodulenet.core.findings import Findings
    from nodulenet.core.nodule import Nodule
    from nodulenet.core.scan import Scan
    from nodulenet.followup.comparing import compare
    from nodulenet.inference.detector import Detector
    from nodulenet.io.scans import read_scan
    from nodulenet.model.nodulenet import NoduleNet

__all__ = [
    "NOTICE",
    "Detector",
    "Findings",
    "Nodule",
    "NoduleNet",
    "NoduleNetError",
    "Scan",
    "__version__",
    "compare",
    "read_scan",
]

# Imported on first use, so that `nodulenet --help` needs no torch and `nodulenet.ops` nothing else.
_MODULES = {
    "Detector": "inference.detector",
    "Findings": "core.findings",
    "Nodule": "core.nodule",
    "NoduleNet": "model.nodulenet",
    "NoduleNetError": "core.errors",
    "Scan": "core.scan",
    "compare": "followup.comparing",
    "read_scan": "io.scans",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'nodulenet' has no attribute {name!r}")
    return getattr(import_module(f"nodulenet.{_MODULES[name]}"), name)
