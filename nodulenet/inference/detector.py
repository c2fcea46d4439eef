"""The detector that people call."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nodulenet.errors import NoduleNetError, UsageError
from nodulenet.files import StrPath
from nodulenet.findings import NODULE_TYPES, Findings
from nodulenet.inference.lungs import Lungs
from nodulenet.inference.measuring import border_warnings, measure_nodule
from nodulenet.io.model_file import StoredModel, load_model
from nodulenet.io.scans import read_scan
from nodulenet.pipeline.devices import choose_device
from nodulenet.scan import Scan

_NO_LUNGS = "No lungs were found, as in a crop, so the whole volume was searched."
_CROWDED = "There are so many findings that some may be missing: the model keeps a limited number of candidates."


def volume_tensors(axial: Scan) -> tuple[Tensor, Tensor]:
    """The HU and spacing that `Detection`, and every export, takes."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # It is only read.
        return torch.from_numpy(np.ascontiguousarray(axial.hu)), torch.tensor(axial.grid.spacing, dtype=torch.float32)


class Detector:
    """Finds and measures the nodules of a scan.

    >>> findings = Detector.load()("ct/")  # doctest: +SKIP
    """

    def __init__(self, model: StoredModel, device: str | torch.device = "auto") -> None:
        self.model = model
        self.device = choose_device(device)
        self.detection = model.detection().to(self.device)

    @classmethod
    def load(
        cls, path: StrPath | None = None, device: str | torch.device = "auto", layer_norm: str = "fused"
    ) -> "Detector":
        """From a model file; by default, the bundled one."""
        return cls(load_model(path, layer_norm), device)

    def threshold_for(self, threshold: float | None = None, false_positives: float | None = None) -> float:
        """The given threshold, or the stored one for a rate of false positives a scan, or the model's default."""
        calibration = self.model.card.calibration
        if threshold is not None and false_positives is not None:
            raise UsageError("Give a threshold or a number of false positives, not both.")
        if threshold is not None:
            if not 0 <= threshold <= 1:
                raise UsageError(f"The threshold is a probability from 0 to 1, not {threshold}.")
            return threshold
        if false_positives is None:
            return calibration.default_threshold
        rates = sorted(calibration.thresholds)
        if not rates or not rates[0] <= false_positives <= rates[-1]:
            known = f"for {rates[0]:g} to {rates[-1]:g}" if rates else "for no number of"
            raise UsageError(f"The model has thresholds {known} false positives a scan, not {false_positives:g}.")
        return float(
            np.interp(np.log(false_positives), np.log(rates), [calibration.thresholds[rate] for rate in rates])
        )

    def __call__(
        self,
        scan: Any,
        threshold: float | None = None,
        *,
        false_positives: float | None = None,
        whole_volume: bool = False,
        progress: Callable[[str], object] = lambda stage: None,
    ) -> Findings:
        """`scan` is anything that `read_scan` takes. `progress` is told each stage's name as it starts."""
        threshold = self.threshold_for(threshold, false_positives)
        scan = read_scan(scan)
        axial = scan.axial()
        with torch.no_grad(), torch.autocast(self.device.type, enabled=self.device.type == "cuda"):
            hu, spacing = (tensor.to(self.device) for tensor in volume_tensors(axial))
            progress("finding the lungs")
            cells = self.detection.lungs(hu, spacing)
            progress("screening")
            candidates = self._screen(hu, spacing, torch.zeros_like(cells) if whole_volume else cells)
            progress("judging candidates")
            outputs = self.detection.refine(hu, spacing, candidates, threshold)
        progress("measuring")
        boxes, scores, masks, types = (tensor[outputs[1] >= threshold].cpu().numpy() for tensor in outputs)
        lungs = Lungs(cells.cpu().numpy(), self.detection.lungs.cell_mm, axial)
        kinds = [NODULE_TYPES[row.argmax()] if self.model.card.calibration.has_types else None for row in types]
        rows = enumerate(zip(scores.tolist(), kinds, boxes, masks), 1)
        nodules = tuple(measure_nodule(scan, lungs, label, *row) for label, row in rows)
        crowded = (_CROWDED,) if len(scores) >= self.model.card.inference.max_candidates / 2 else ()
        return Findings(
            scan.id,
            nodules,
            scan.grid,
            threshold,
            self.model.sha256,
            scan.warnings + lungs.warnings() + border_warnings(nodules, scan.grid.shape) + crowded,
            scan.notes + (() if lungs.found or whole_volume else (_NO_LUNGS,)),
        )

    def _screen(self, hu: Tensor, spacing: Tensor, lungs: Tensor) -> Tensor:
        """Tiles change no result, so when a GPU's memory runs out they are halved, and stay so."""
        while True:
            try:
                return self.detection.screen(hu, spacing, lungs)
            except torch.OutOfMemoryError as error:
                if not self.detection.shrink_tiles():
                    raise NoduleNetError(
                        f"{self.device} is out of memory at the smallest tile. Use the CPU."
                    ) from error
            torch.cuda.empty_cache()
