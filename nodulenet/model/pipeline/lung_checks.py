"""What the lungs' outline says about a scan: what was not searched, and what cannot be right."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from nodulenet.model.pipeline.cells import indices_along, place_below, widened
from nodulenet.model.pipeline.orientation import OrientationCheck


class LungFacts(NamedTuple):
    """A pair is the left lung's value and the right one's. Where no lungs were found, every bool is false."""

    volumes_ml: Tensor  # [2]
    is_cut: Tensor  # [3, 2]: at each axis' first and last face
    is_missing: Tensor  # [2]
    opacities_ml: Tensor  # [2]: of dense tissue that is no finding
    has_opacity: Tensor  # [2]
    height_mm: Tensor
    width_mm: Tensor
    has_impossible_size: Tensor
    disagreements: Tensor  # [3]: of the spine, the heart and the apex with the stated orientation


class LungChecks(nn.Module):
    """On cells of `cell_mm`, which end where the scan does."""

    def __init__(self, cell_mm: float) -> None:
        super().__init__()
        self.orientation = OrientationCheck(cell_mm)
        self.cell_mm = cell_mm
        self.cell_ml = cell_mm**3 / 1000
        self.cut_area_mm2 = 2500
        self.smallest_share_of_other = 0.15
        self.opaque_hu = -250
        self.opaque_above_share = 0.6  # Dense tissue that is only half taken for lung may be the liver's dome.
        self.large_opacity_ml = 20
        self.nodule_margin_mm = 6
        self.aerated_hu = -500
        self.stray_share = 0.002
        self.tallest_mm = 440
        self.widest_mm = 380
        self.flattest_shape = 0.45  # the height of whole lungs over their width
        self.end_area_share = 0.3  # of the widest slice: lungs whose first and last slices hold less are whole
        self.smallest_oriented_ml = 300  # of each lung

    def forward(self, lungs: Tensor, hu: Tensor, boxes_mm: Tensor) -> LungFacts:
        """From each lung's share `[2, D, H, W]`, each cell's HU, and the findings' `boxes_mm[K, 6]`."""
        lung = (lungs[0] + lungs[1] > 0.5).float()
        left = lung * (lungs[0] >= lungs[1])
        sides = torch.stack([left, lung - left])
        volumes_ml = sides.sum([1, 2, 3]) * self.cell_ml
        is_missing = volumes_ml < self.smallest_share_of_other * volumes_ml.max()
        sure_lung = (lungs[0] + lungs[1] > self.opaque_above_share).float()
        opacities_ml = (sides * self._opaque(sure_lung, hu, boxes_mm)).sum([1, 2, 3]) * self.cell_ml
        # Air is surer than the outline of a chest so unlike any.
        air = lung * (hu < self.aerated_hu)
        areas = air.sum([1, 2])
        height_mm = self._length_mm(areas)
        width_mm = self._length_mm(air.sum([0, 1]))
        spine, heart, apex = self.orientation(lung, hu)
        return LungFacts(
            volumes_ml=volumes_ml,
            is_cut=self._face_cells(lung) * self.cell_mm**2 > self.cut_area_mm2,
            is_missing=is_missing,
            opacities_ml=opacities_ml,
            has_opacity=(opacities_ml >= self.large_opacity_ml) & ~is_missing,
            height_mm=height_mm,
            width_mm=width_mm,
            has_impossible_size=self._is_impossible(height_mm, width_mm, areas, volumes_ml),
            disagreements=torch.stack([spine, heart, apex]) & (volumes_ml.min() >= self.smallest_oriented_ml),
        )

    def _face_cells(self, lung: Tensor) -> Tensor:
        faces: list[Tensor] = []
        for axis in range(3):
            faces.append(torch.stack([lung.select(axis, 0).sum(), lung.select(axis, -1).sum()]))
        return torch.stack(faces)

    def _opaque(self, lung: Tensor, hu: Tensor, boxes_mm: Tensor) -> Tensor:
        """Dense lung that is too thick to be a vessel or the outline's own edge, and lies in no finding's box."""
        thick = widened(1 - widened(1 - lung * (hu > self.opaque_hu)))
        spans: list[Tensor] = []
        for axis in range(3):
            centres = (indices_along(lung, axis) + 0.5) * self.cell_mm
            is_past_start = centres >= boxes_mm[:, axis, None] - self.nodule_margin_mm
            is_before_end = centres <= boxes_mm[:, axis + 3, None] + self.nodule_margin_mm
            # One empty row more: not every runtime multiplies matrices without any.
            spans.append(torch.cat([(is_past_start & is_before_end).float(), 0 * centres[None]]))
        z, y, x = spans
        in_boxes = (z.t()[:, None] * y.t()[None]) @ x
        return thick * (in_boxes == 0)

    def _length_mm(self, counts: Tensor) -> Tensor:
        return (place_below(counts, 1 - self.stray_share) - place_below(counts, self.stray_share) + 1) * self.cell_mm

    def _is_impossible(self, height_mm: Tensor, width_mm: Tensor, areas: Tensor, volumes_ml: Tensor) -> Tensor:
        """Whole lungs are about as tall as the pair is wide."""
        end_within = torch.maximum(areas[0], areas[-1]) < self.end_area_share * areas.max()
        is_flat = end_within & (volumes_ml.min() > 0) & (height_mm < self.flattest_shape * width_mm)
        return (is_flat | (height_mm >= self.tallest_mm) | (width_mm >= self.widest_mm)) & (areas.max() > 0)
