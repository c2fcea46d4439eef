"""Made node.tar.xz, with release d32a98a installed and its tests/ on the path. It is never made again.

Of three studies, one is delivered, one is owed, and one is held.
"""

import tarfile
from pathlib import Path

from support.dicom import slices_of
from support.nodes import Archive, InlineNode

from nodulenet import Detector
from nodulenet.core.phantom import make_phantom
from nodulenet.service.settings import NodeSettings

scan = make_phantom(2, (10,), extent_mm=(32, 40, 48), spacing_zyx=(2.0, 1.0, 1.0)).scan
with Archive() as pacs:
    for name in ("delivered", "owed", "held"):
        given = {"send_to": [pacs.address], "objects": ["sr"], "hold_for_review": name == "held"}
        with InlineNode(NodeSettings(output=Path("node"), settle=0, **given), Detector.load()) as node:
            node.receive(slices_of(scan, PatientID=name))
            node.settle() if name == "delivered" else node.work()

with tarfile.open("node.tar.xz", "w:xz") as archive:
    archive.add("node", filter=lambda each: None if each.name.endswith((".safetensors", ".html")) else each)
