"""The detector that people call."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from nodulenet.core.anatomy import Anatomy
from nodulenet.core.brock import with_risks
from nodulenet.core.errors import ModelError, UsageError
from nodulenet.core.files import StrPath
from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule
from nodulenet.core.risk_factors import RiskFactors
from nodulenet.core.scan import Scan
from nodulenet.inference.coverage import Coverage, anatomy_of
from nodulenet.inference.emphysema import measure_emphysema
from nodulenet.inference.measuring import axial_boxes_mm, border_warnings, measure_nodule, volume_tensors
from nodulenet.inference.points import same_nodule_warnings, split_measured
from nodulenet.io.scans import read_scan
from nodulenet.model.backbone import fold_norms
from nodulenet.model.int8_backbone import Int8UNet, suits_int8
from nodulenet.model.model_file import StoredModel, load_model
from nodulenet.model.nodulenet import NoduleNet
from nodulenet.model.pipeline.devices import choose_device, choose_precision, fastest_float, true_float32
from nodulenet.model.pipeline.lobes import LobeSegmenter
from nodulenet.model.pipeline.point_prompts import outline_at
from nodulenet.model.pipeline.stages import within_memory

_NO_LUNGS = "No lungs were found, as in a crop, so the whole volume was searched."
_CROWDED = "There are so many findings that some may be missing: the model keeps a limited number of candidates."
_ONLY_POINTS = "Only the given points were measured; the lungs were not searched."
_UNCALIBRATED = "This model was calibrated on too few whole scans, so its probabilities and thresholds are unreliable."
_EMBEDDED_AT_ONCE = 8
_VIEWS = (1, 2, 4, 8)
Progress = Callable[[str], object]
_progress: ContextVar[Progress] = ContextVar("progress", default=lambda stage: None)  # Each thread has its own.


def _announce(stage: nn.Module, name: str) -> None:
    def hook(module: nn.Module, inputs: object) -> None:
        _progress.get()(name)

    stage.register_forward_pre_hook(hook)


def _on_host(tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
    """In one copy, since each would wait for a GPU."""
    joined = torch.cat([tensor.flatten() for tensor in tensors.values()]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors.values()])
    return {name: part.view(tensor.shape).numpy() for (name, tensor), part in zip(tensors.items(), parts)}


def _rows_of(found: dict[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
    return [{name: values[index] for name, values in found.items()} for index in range(len(found["scores"]))]


def lobe_segmenter_of(model: StoredModel) -> LobeSegmenter | None:
    """A model from before lobes borrows the bundled segmenter, which needs only the lungs' outline."""
    if model.lungs is None:
        return None
    network = model.lobes or load_model().lobes
    return LobeSegmenter(fold_norms(copy.deepcopy(network))) if network else None


class Detector:
    """Finds and measures the nodules of a scan.

    Several threads may call one detector at the same time. It can be pickled, as for a spawned worker.

    Args:
        model: A `NoduleNet`, whose present weights are copied. `Detector.load` reads a model file instead.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        precision: In which candidates are chosen: `auto`, `float32`, `bfloat16`, `float16` or `int8`.
        views: How many mirrored views test-time augmentation averages: 1, 2, 4 or 8. The default is the model's.

    Examples:
        >>> findings = Detector.load()("ct/")  # doctest: +SKIP
    """

    def __init__(
        self,
        model: NoduleNet | StoredModel,
        device: str | torch.device = "auto",
        precision: str = "auto",
        views: int | None = None,
    ) -> None:
        model = model.stored() if isinstance(model, NoduleNet) else model
        if views not in (None, *_VIEWS):
            raise UsageError(f"The number of views is 1, 2, 4 or 8, not {views}.")
        self.views = views or model.card.inference.views
        inference = model.card.inference.model_copy(update={"views": self.views})
        model = replace(model, card=model.card.model_copy(update={"inference": inference}))
        self.model = model
        self.grading_threshold = model.card.calibration.grading_threshold
        self.asked_precision = precision
        self.device = choose_device(device)
        self.pipeline = model.pipeline().to(self.device)
        self.precision = choose_precision(precision, self.device, suits_int8(model.network.backbone))
        floats = self.precision if self.precision.is_floating_point else fastest_float(self.device)
        self.pipeline.use_precision(floats, Int8UNet(model.network.backbone) if self.precision == torch.int8 else None)
        self.lobes = lobe_segmenter_of(model)
        if self.lobes:
            self.lobes.to(self.device).use_precision(floats)
        _announce(self.pipeline.lungs, "finding the lungs")
        _announce(self.pipeline.proposal_generator, "finding candidates")
        _announce(self.pipeline.single_view_scorer, "scoring candidates")
        _announce(self.pipeline.scorer, "scoring candidates")

    @classmethod
    def load(
        cls,
        path: StrPath | None = None,
        device: str | torch.device = "auto",
        layer_norm: str = "fused",
        precision: str = "auto",
        views: int | None = None,
        allow_import: str | None = None,
    ) -> "Detector":
        """Loads a model file.

        Args:
            path: The file. The default is the bundled model.
            device: `auto`, `cpu`, `cuda` or `cuda:N`.
            layer_norm: Whose LayerNorm the heads use: `fused`, `torch` or `apex`.
            precision: In which candidates are chosen: `auto`, `float32`, `bfloat16`, `float16` or `int8`.
            views: How many mirrored views test-time augmentation averages: 1, 2, 4 or 8. The default is the model's.
            allow_import: The `module:Class` of the model's backbone, if that is your own class.

        Returns:
            The detector.
        """
        return cls(load_model(path, layer_norm, allow_import), device, precision, views)

    def __reduce__(self) -> tuple[Any, ...]:
        """The stages are built again from the model, since they hold hooks and suit only this processor."""
        return type(self), (self.model, self.device, self.asked_precision, self.views)

    def stored_models(self) -> list[StoredModel]:
        """The models that it is made of."""
        return [self.model]

    def threshold_for(self, threshold: float | None = None, false_positives: float | None = None) -> float:
        """The lowest probability to report.

        Args:
            threshold: A probability from 0 to 1, which is checked and returned.
            false_positives: Instead, about how many false positives per scan may have, from 0.125 to 8.

        Returns:
            The threshold; with neither argument, the model's default.
        """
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
            raise UsageError(f"The model has thresholds {known} false positives per scan, not {false_positives:g}.")
        return float(
            np.interp(np.log(false_positives), np.log(rates), [calibration.thresholds[rate] for rate in rates])
        )

    def __call__(
        self,
        scan: Any,
        threshold: float | None = None,
        *,
        affine: ArrayLike | None = None,
        false_positives: float | None = None,
        whole_volume: bool = False,
        progress: Progress = lambda stage: None,
    ) -> Findings:
        """Finds, outlines and measures the nodules of one scan.

        Args:
            scan: Anything that `read_scan` takes, such as a path, a nibabel image or a MONAI `MetaTensor`.
            threshold: The lowest probability to report. The default is the model's.
            affine: If `scan` is an array or a tensor `[I, J, K]`, the `[4, 4]` from its indices to RAS millimetres.
            false_positives: Instead of `threshold`, about how many false positives per scan may have.
            whole_volume: Also search outside the lungs.
            progress: Is called with each stage's name as it starts.

        Returns:
            The findings, most probable first, in LPS millimetres. Read their `warnings` too.
        """
        threshold = self.threshold_for(threshold, false_positives)
        return self._search(read_scan(scan, affine=affine), threshold, whole_volume, progress)

    def _search(self, scan: Scan, threshold: float, whole_volume: bool, progress: Progress) -> Findings:
        found = self._run(
            scan, lambda hu, spacing: self.pipeline.detect(hu, spacing, threshold, whole_volume), progress
        )
        anatomy = self._anatomy(scan, found)
        rows = [row for row in _rows_of(found) if row["scores"] >= threshold]
        nodules = tuple(measure_nodule(scan, anatomy, self.model.card, *numbered) for numbered in enumerate(rows, 1))
        return self._concluded(scan, anatomy, nodules, threshold, whole_volume)

    def _concluded(
        self, scan: Scan, anatomy: Anatomy, nodules: tuple[Nodule, ...], threshold: float, whole_volume: bool
    ) -> Findings:
        # A mark that is too doubtful to be graded must not silence the warning of the opacity that it lies on.
        gradable = [nodule for nodule in nodules if nodule.probability >= self.grading_threshold]
        coverage = Coverage(scan, anatomy, gradable)
        gaps = coverage.gaps()
        if len(nodules) >= self.model.card.inference.crowded_from:
            gaps.append(_CROWDED)
        notes = list(scan.notes)
        if not coverage.found and not whole_volume:
            notes.append(_NO_LUNGS)
        findings = replace(
            self._findings(scan, anatomy, nodules, threshold, [*gaps, *coverage.doubts()]),
            notes=tuple(notes),
            searched_ml=coverage.searched_ml if coverage.found else None,
            lungs_wholly_searched=coverage.found and not gaps and not scan.is_partial,
            emphysema=measure_emphysema(scan, anatomy),
        )
        return with_risks(findings)

    def measure(
        self,
        scan: Any,
        points: ArrayLike,
        *,
        reach_mm: float = 1.0,
        progress: Progress = lambda stage: None,
        diameter_mm: float | None = None,
    ) -> Findings:
        """Outlines and measures the nodule at each of some points, whatever its probability.

        Args:
            scan: Anything that `read_scan` takes.
            points: `[K, 3]`: x, y and z in LPS millimetres.
            reach_mm: How far outside a nodule its point may lie.
            progress: Is called with each stage's name as it starts.
            diameter_mm: If given, each nodule is outlined as at most about this size, centred on its point.

        Returns:
            The findings. A nodule's `label` is its point's number, from 1. Points with none are in `unmeasured`.
        """
        scan = read_scan(scan)
        given = np.asarray(points, float)
        if (given.size and given.shape[-1] != 3) or not np.isfinite(given).all():
            raise UsageError("Points are rows of three finite numbers: x, y and z in LPS millimetres.")
        given = given.reshape(-1, 3)
        axial = scan.grid.axial()
        inside = np.flatnonzero(axial.contains(given))
        places = torch.from_numpy(axial.to_voxels(given[inside]) * axial.spacing).float().to(self.device)
        stages = partial(outline_at, self.pipeline, points=places, reach_mm=reach_mm, diameter_mm=diameter_mm)
        found = self._run(scan, stages, progress)
        anatomy = self._anatomy(scan, found)
        rows = zip((inside + 1).tolist(), _rows_of(found))
        outlined = [measure_nodule(scan, anatomy, self.model.card, *numbered) for numbered in rows]
        nodules, unmeasured = split_measured(scan, given, outlined, reach_mm)
        warnings = [f"Point {point.label} was not measured: {point.remark}." for point in unmeasured]
        warnings += [*same_nodule_warnings(nodules), *Coverage(scan, anatomy).doubts()]
        findings = replace(
            self._findings(scan, anatomy, nodules, 0.0, warnings),
            unmeasured=unmeasured,
            notes=(*scan.notes, _ONLY_POINTS),
            lungs_wholly_searched=False,
            grading_threshold=0.0,  # Whoever gives a point says that a nodule is there.
        )
        return with_risks(findings)

    def embed(self, scan: Any, findings: Iterable[Nodule]) -> np.ndarray:
        """A feature vector for each finding, as for a classifier of your own or a search for similar nodules.

        It is the RoI head's last feature map at the finding's box, averaged over space and over the mirrored views.

        Args:
            scan: Anything that `read_scan` takes.
            findings: The scan's findings, or any of its nodules. They may be edited, or another model's.

        Returns:
            `[K, C]` in float32, in the findings' order. C is 128 for the bundled model.
        """
        scan = read_scan(scan)
        if isinstance(findings, Findings) and not findings.grid.matches(scan.grid):
            raise UsageError(f"The findings of {findings.scan_id} lie on another grid than {scan.id}.")
        hu, spacing = (tensor.to(self.device) for tensor in volume_tensors(scan.axial()))
        boxes = torch.from_numpy(axial_boxes_mm(scan, list(findings))).float().to(self.device)
        windows = self.pipeline.scorer.windows
        with torch.no_grad(), true_float32:
            parts = [windows.embeddings(windows(hu, spacing, part, False)) for part in boxes.split(_EMBEDDED_AT_ONCE)]
        return torch.cat(parts).cpu().numpy()

    def anatomy(self, scan: Scan) -> Anatomy:
        """The scan's lungs and lobes, without a search for nodules."""
        found = self._run(scan, lambda hu, spacing: {"lungs": self.pipeline.lungs(hu, spacing)}, lambda stage: None)
        return self._anatomy(scan, found)

    def lung_cells(self, scan: Scan, cell_mm: float) -> np.ndarray:
        """Which cells of `scan.axial().grid.isotropic(cell_mm)` are lung."""
        return self.anatomy(scan).lung_cells(cell_mm)

    def _anatomy(self, scan: Scan, found: dict[str, np.ndarray]) -> Anatomy:
        """Takes the lungs and the lobes out of `found`, which then has only a row for each finding."""
        lungs = found.pop("lungs")
        heights = found.pop("lobes", None)
        return anatomy_of(scan, self.pipeline.lungs.cell_mm, lungs, heights if lungs.any() else None)

    def _findings(
        self, scan: Scan, anatomy: Anatomy, nodules: tuple[Nodule, ...], threshold: float, warnings: Sequence[str]
    ) -> Findings:
        all_warnings = [*scan.warnings, *warnings, *border_warnings(nodules, scan.grid.shape)]
        if not self.model.card.calibration.is_reliable:
            all_warnings.append(_UNCALIBRATED)
        return Findings(
            scan_id=scan.id,
            nodules=nodules,
            grid=scan.grid,
            threshold=threshold,
            model_sha256=self.model.sha256,
            warnings=tuple(all_warnings),
            source=scan.describe(),
            lung_mask=anatomy.lung_labels,
            anatomy=anatomy,
            risk_factors=RiskFactors.of(scan.dicom),
            grading_threshold=self.grading_threshold,
        )

    def _run(
        self, scan: Scan, stages: Callable[[Tensor, Tensor], dict[str, Tensor]], progress: Progress
    ) -> dict[str, np.ndarray]:
        _progress.set(cache(progress))  # so that it hears of each stage once
        with torch.no_grad(), true_float32:
            hu, spacing = (tensor.to(self.device, non_blocking=True) for tensor in volume_tensors(scan.axial()))
            found = within_memory(self.pipeline, lambda: stages(hu, spacing))
            if self.lobes:
                found["lobes"] = self.lobes(hu, spacing, found["lungs"])
        progress("measuring")
        arrays = _on_host(found)
        if faulty := [name for name, values in arrays.items() if not np.isfinite(values).all()]:
            raise ModelError(
                f"{scan.source or scan.id}: the model gave values that are not finite ({', '.join(faulty)}), so "
                "nothing can be said of this scan. Use the precision float32, or another model."
            )
        return arrays
