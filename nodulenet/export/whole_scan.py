"""All that `Detector` does, as one call on tensors."""

import math

import torch
from torch import Tensor, nn

from nodulenet.core.nodule import LOBES, NODULE_TYPES
from nodulenet.inference.detector import lobe_segmenter_of
from nodulenet.io import limits, plausibility
from nodulenet.model.model_file import StoredModel
from nodulenet.model.pipeline.cells import indices_along, values_at_centres, within_scan
from nodulenet.model.pipeline.geometry import Reorient, to_world, voxel_volume
from nodulenet.model.pipeline.labelling import LobeFinder, Painter
from nodulenet.model.pipeline.lung_checks import LungChecks
from nodulenet.model.pipeline.measures import centroids_of, volumes_of
from nodulenet.model.pipeline.resample import extent_of

WARNINGS = (
    "not_hounsfield",
    "cut_to_a_window",
    "implausible_affine",
    "thick_slices",
    "no_lungs",
    "lungs_cut_off",
    "lung_missing",
    "large_opacity",
    "impossible_size",
    "orientation_disagrees",
    "nodule_at_edge",
    "crowded",
    "not_finite",
)
AXIAL_INPUTS = ("hu", "spacing")
NIBABEL_INPUTS = ("voxels", "affine")
CANDIDATE_NAMES = ("boxes", "scores", "masks", "types")
MAIN_NAMES = (
    *("center_mm", "probability", "diameter_mm", "volume_mm3"),
    *("type", "lobe", "lobe_probability", "mask", "warnings"),
)


def _by_side(lungs: Tensor) -> Tensor:
    """A model of format 1 finds both lungs as one. They are parted at the volume's middle."""
    if lungs.size(0) == 2:
        return lungs
    is_left = indices_along(lungs, 3) >= lungs.size(3) / 2
    return torch.cat([lungs * is_left, lungs * ~is_left])


def _reaches_edge(mask: Tensor) -> Tensor:
    faces = [mask[0], mask[-1], mask[:, 0], mask[:, -1], mask[:, :, 0], mask[:, :, -1]]
    return torch.stack([face.float().sum() for face in faces]).sum() > 0


def _value_flags(hu: Tensor, spacing: Tensor, lattice: int = 58) -> tuple[Tensor, Tensor]:
    """Whether an axial `hu[D, H, W]` is not in Hounsfield units, and whether it is cut to a window."""
    sample = values_at_centres(hu, extent_of(hu) / lattice, hu.new_empty([lattice, lattice, lattice]))
    low = hu.min()
    is_body = plausibility.is_body(extent_of(hu) * spacing)
    corners = sample[:: lattice - 1, :: lattice - 1, :: lattice - 1]
    # Padding that has overflowed, which only `read_scan` mends.
    is_wrapped = (corners >= limits.LOWEST_WRAPPED_HU).float().sum() >= limits.FEWEST_PADDED_CORNERS
    is_wrong = plausibility.is_offset(sample, low) | plausibility.lacks_air(low, is_body) | is_wrapped
    is_wrong = is_wrong | (is_body & plausibility.lacks_soft_tissue(sample)) | ~hu.sum().isfinite()
    return is_wrong, is_body & plausibility.is_windowed(sample, low, hu.max())


class WholeScan(nn.Module):
    """Its subclasses differ in `forward`."""

    input_names: tuple[str, str] = NIBABEL_INPUTS  # of `forward`

    def __init__(self, model: StoredModel) -> None:
        super().__init__()
        self.pipeline = model.pipeline()
        self.lobe_segmenters = nn.ModuleList(filter(None, [lobe_segmenter_of(model)]))  # one or none
        self.cell_mm = self.pipeline.lungs.cell_mm
        self.reorient = Reorient()
        self.lung_checks = LungChecks(self.cell_mm)
        self.lobe_finder = LobeFinder(self.cell_mm)
        self.painter = Painter()
        self.threshold = model.card.calibration.default_threshold
        self.has_types = model.card.calibration.has_types
        self.grading_threshold = model.card.calibration.grading_threshold
        self.nowhere_mm = -1e4
        self.crowded_from = model.card.inference.crowded_from
        self.warning_names = list(WARNINGS)
        self.type_names = list(NODULE_TYPES)
        self.lobe_names = ["unknown", *LOBES]
        _type, *learnt = self.pipeline.output_names
        self.further_names = [*learnt, "solid_diameter_mm", "pleura_mm", "measured_core_mm"]
        self.eval()

    def output_names(self) -> list[str]:
        """Those of what `forward` returns, in order."""
        return list(dict.fromkeys([*MAIN_NAMES, "type_probabilities", *self.further_names]))

    @torch.jit.export
    def findings(self, voxels: Tensor, affine: Tensor, threshold: float | None = None) -> dict[str, Tensor]:
        """From `voxels[I, J, K]` in any orientation, and their `affine[4, 4]` to RAS.

        docs/exported-models.md lists the keys.
        """
        is_one_frame = voxels.dim() == 4 and voxels.size(3) == 1
        if is_one_frame:
            voxels = voxels[:, :, :, 0]
        if voxels.dim() != 3 or list(affine.shape) != [4, 4]:
            raise ValueError("expected voxels of shape [I, J, K] and an affine of shape [4, 4]")
        self.pipeline.check_can_run(voxels)
        lowest = self.threshold if threshold is None else threshold
        if lowest < 0 or lowest > 1:
            raise ValueError("the threshold is a probability from 0 to 1")
        layout = self.reorient.layout(voxels, affine)
        hu = self.reorient(voxels, layout)
        spacing = layout.steps.square().sum(1).sqrt()

        found = self.pipeline.detect(hu, spacing, lowest)
        lungs = found.pop("lungs")
        wanted = (~(found["scores"] < lowest)).nonzero()[:, 0]  # A NaN stays, and sets a flag.
        found = {name: values.index_select(0, wanted) for name, values in found.items()}
        boxes = found["boxes"]
        masks = found["masks"]
        centres = centroids_of(masks, boxes)
        volumes = volumes_of(masks, boxes) * voxel_volume(layout)
        diameters = (6 / math.pi * volumes) ** (1 / 3)

        lobes = torch.zeros_like(wanted)
        lobe_probabilities = torch.zeros_like(volumes)
        for segmenter in self.lobe_segmenters:
            heights = segmenter(hu, spacing, lungs)
            lobes, lobe_probabilities = self.lobe_finder.lobes(lungs, heights, centres * spacing, diameters)
        labels = self.painter(voxels, layout, boxes, masks)
        result = {
            "center_mm": to_world(layout, centres),
            "probability": found["scores"],
            "diameter_mm": diameters,
            "volume_mm3": volumes,
            "type": found["type"].argmax(1) if self.has_types else torch.full_like(wanted, -1),
            "lobe": lobes,
            "lobe_probability": lobe_probabilities,
            "mask": labels[:, :, :, None] if is_one_frame else labels,
            "warnings": self._flags(hu, spacing, layout.is_stand_in, lungs, found, labels),
        }
        result["type_probabilities"] = found["type"]
        for name in self.further_names:
            if name not in result:
                result[name] = found[name]
        return result

    def _flags(
        self, hu: Tensor, spacing: Tensor, is_stand_in: Tensor, lungs: Tensor, found: dict[str, Tensor], labels: Tensor
    ) -> Tensor:
        is_not_hounsfield, is_windowed = _value_flags(hu, spacing)
        cells = _by_side(within_scan(lungs, extent_of(hu) * spacing, self.cell_mm))
        cell_hu = values_at_centres(hu, self.cell_mm / spacing, cells[0])
        is_doubtful = found["scores"] < self.grading_threshold  # Such a mark explains no opacity.
        boxes_mm = (found["boxes"] * spacing.repeat(2)).masked_fill(is_doubtful[:, None], self.nowhere_mm)
        facts = self.lung_checks(cells, cell_hu, boxes_mm)
        flags = {
            "not_hounsfield": is_not_hounsfield,
            "cut_to_a_window": is_windowed,
            "implausible_affine": is_stand_in,
            "thick_slices": plausibility.has_thick_slices(spacing),
            "no_lungs": facts.volumes_ml.sum() == 0,
            "lungs_cut_off": facts.is_cut.any(),
            "lung_missing": facts.is_missing.any(),
            "large_opacity": facts.has_opacity.any(),
            "impossible_size": facts.has_impossible_size | plausibility.has_impossible_extent(extent_of(hu), spacing),
            "orientation_disagrees": facts.disagreements.any(),
            "nodule_at_edge": _reaches_edge(labels),
            "crowded": torch.ones_like(found["scores"]).sum() >= self.crowded_from,
            "not_finite": ~(lungs.sum() + found["scores"].sum() + found["masks"].sum()).isfinite(),
        }
        return torch.stack([flags[name] for name in self.warning_names])


class Candidates(WholeScan):
    """Its `forward` is `Pipeline`'s."""

    input_names = AXIAL_INPUTS

    def output_names(self) -> list[str]:
        """Those four."""
        return list(CANDIDATE_NAMES)

    def forward(self, hu: Tensor, spacing: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Boxes, scores, masks and types of every candidate in an axial `hu[D, H, W]`."""
        return self.pipeline(hu, spacing)


class NamedCandidates(WholeScan):
    """Its `forward` gives a dictionary: those four, and all else that is said of each candidate."""

    input_names = AXIAL_INPUTS

    def output_names(self) -> list[str]:
        """The dictionary's keys."""
        return [*CANDIDATE_NAMES, *self.further_names]

    def forward(self, hu: Tensor, spacing: Tensor) -> dict[str, Tensor]:
        """A tensor `[K, ...]` for each name."""
        found = self.pipeline.detect(hu, spacing)
        result = {"boxes": found["boxes"], "scores": found["scores"], "masks": found["masks"], "types": found["type"]}
        for name in self.further_names:
            result[name] = found[name]
        return result


class NamedFindings(WholeScan):
    """Its `forward` is `findings`, for formats that hold one function."""

    def forward(self, voxels: Tensor, affine: Tensor) -> dict[str, Tensor]:
        """At the model's own threshold."""
        return self.findings(voxels, affine, None)


class FindingsInOrder(WholeScan):
    """Its `forward` gives the tensors of `MAIN_NAMES`, for servers that take no dictionary."""

    def output_names(self) -> list[str]:
        """Without what the model has learnt besides."""
        return list(MAIN_NAMES)

    def forward(
        self, voxels: Tensor, affine: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        """At the model's own threshold."""
        found = self.findings(voxels, affine, None)
        return (
            found["center_mm"],
            found["probability"],
            found["diameter_mm"],
            found["volume_mm3"],
            found["type"],
            found["lobe"],
            found["lobe_probability"],
            found["mask"],
            found["warnings"],
        )
