"""Runs nodulenet's export inside a MONAI bundle. It needs MONAI and nibabel, and no nodulenet."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


@dataclass
class Detection:
    """For each image, writes the nodules' labels on its own grid, and `findings.json` beside them."""

    network: Any
    load: Any
    save: Any
    device: torch.device
    threshold: float | None

    def run(self, images: Sequence[str]) -> None:
        """`images` are paths."""
        if not images:
            raise FileNotFoundError("There are no NIfTI files in `dataset_dir`.")
        for path in images:
            image = self.load(path)
            with torch.no_grad():
                found = self.network.findings(image.as_tensor().to(self.device), image.affine, self.threshold)
            mask_file = Path(self.save.folder_layout.filename(subject=path))
            self.save(found.pop("mask")[None].cpu(), image.meta)
            mask_file.with_name("findings.json").write_text(json.dumps(self._in_words(found), indent=1))

    def _in_words(self, found: dict[str, torch.Tensor]) -> dict[str, Any]:
        columns = {name: values.tolist() for name, values in found.items()}
        warnings = [name for name, is_set in zip(self.network.warning_names, columns.pop("warnings")) if is_set]
        columns["type"] = [self.network.type_names[index] if index >= 0 else None for index in columns["type"]]
        columns["lobe"] = [self.network.lobe_names[index] for index in columns["lobe"]]
        nodules = [dict(zip(columns, row), label=label) for label, row in enumerate(zip(*columns.values()), 1)]
        return {"coordinate_system": "LPS", "warnings": warnings, "nodules": nodules}
