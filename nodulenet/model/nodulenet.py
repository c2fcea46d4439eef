"""The detector as an `nn.Module`, with the interface of torchvision's detection models."""

import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from nodulenet.core.config import Calibration, InferenceConfig, LossConfig, ModelConfig
from nodulenet.core.errors import ModelError, UsageError
from nodulenet.core.files import StrPath
from nodulenet.core.nodule import NODULE_TYPES
from nodulenet.core.nodule_outputs import TYPE, Output
from nodulenet.core.scan import reference_of_number
from nodulenet.model.backbone import round_up
from nodulenet.model.boxes import as_rois, with_margin
from nodulenet.model.heads import box_deltas, objectness_logits, resolution_features, slice_voxels_of
from nodulenet.model.lobe_net import LobeNet
from nodulenet.model.losses import NoduleNetLoss
from nodulenet.model.lung_net import LungNet
from nodulenet.model.model_file import ModelCard, StoredModel, load_model, model_bytes, save_model
from nodulenet.model.network import DetectionNetwork, FeatureMaps, import_subclass
from nodulenet.model.pipeline.labelling import fill_voxels
from nodulenet.model.pipeline.measures import volumes_of
from nodulenet.model.pipeline.resample import extent_of
from nodulenet.model.pipeline.stages import Pipeline
from nodulenet.model.roi_sampling import RoISampler
from nodulenet.model.targets import Target, TargetBatch, cell_targets, on_device, padded_to, target_key
from nodulenet.ops import float_function, roi_align
from nodulenet.ops.torch_private import not_compiled

LABEL_KINDS = 1 + len(NODULE_TYPES)  # masks, and each type
Model = TypeVar("Model", bound="NoduleNet")
_UNTRAINED = Calibration(has_masks=False, has_types=False, is_reliable=False)
_LARGEST_NORMALISED_VALUE = 20


@not_compiled
def _volumes(images: Tensor | Sequence[Tensor]) -> list[Tensor]:
    """Each image as a plain float32 tensor `[D, H, W]`."""
    shapes = [list(image.shape) for image in images]
    if not shapes or any(len(shape) != 4 or shape[0] != 1 for shape in shapes):
        raise UsageError(f"The images must be [B, 1, D, H, W], or a list of [1, D, H, W]; they are {shapes[:4]}.")
    volumes = [image.as_subclass(Tensor)[0].float() for image in images]
    if torch.stack([volume.detach().abs().max() for volume in volumes]).max() < _LARGEST_NORMALISED_VALUE:
        warnings.warn("The images seem to be normalised. NoduleNet takes Hounsfield units.", stacklevel=2)
    return volumes


class NoduleNet(DetectionNetwork):
    """A 3D U-Net with a proposal head, a RoI head, a mask head, and a head for the type and extra outputs.

    In training mode, `model(images, targets)` returns the losses. In evaluation mode, `model(images)` returns the
    detections. `forward` describes both.

    Args:
        config: The architecture. The default is the bundled model's, with random weights.
        outputs: What the model predicts of each nodule, such as a `PatchDataset`'s `outputs`. The first is the type.
        inference: How it searches a scan.
        loss: The losses' weights, and optionally your own loss class.

    Attributes:
        card: All that `save` stores besides the weights, such as the calibration.
        criterion: The `NoduleNetLoss`.
        score_threshold: The lowest score of a detection in evaluation mode.
    """

    labels_seen: Tensor

    def __init__(
        self,
        config: ModelConfig | None = None,
        outputs: Sequence[Output] = (TYPE,),
        inference: InferenceConfig | None = None,
        loss: LossConfig | None = None,
    ) -> None:
        config = config or ModelConfig()
        loss = loss or LossConfig()
        super().__init__(config, outputs)
        self.card = ModelCard(
            model=config, inference=inference or InferenceConfig(), calibration=_UNTRAINED, outputs=tuple(outputs)
        )
        self.criterion = (import_subclass(loss.criterion, NoduleNetLoss) if loss.criterion else NoduleNetLoss)(loss)
        self.roi_sampler = RoISampler(config)
        self.score_threshold = 0.05
        # A head that never had labels must not pass for a trained one. A buffer follows copies and checkpoints.
        self.register_buffer("labels_seen", torch.zeros(LABEL_KINDS))
        self._image_ids: set[int] = set()
        self._segmenters: tuple[LungNet | None, LobeNet | None] | None = None  # In a tuple, they are not trained.

    @classmethod
    def load(
        cls: type[Model], path: StrPath | None = None, loss: LossConfig | None = None, allow_import: str | None = None
    ) -> Model:
        """Loads a model file, on the CPU and in training mode.

        Args:
            path: The file. The default is the bundled model.
            loss: The losses to train it with.
            allow_import: The `module:Class` of its backbone, if that is your own class.

        Returns:
            The model. Any further parts of a subclass keep their initial weights.
        """
        stored = load_model(path, allow_import=allow_import)
        model = cls(stored.card.model, stored.card.outputs, stored.card.inference, loss)
        model.load_state_dict(model.state_dict() | stored.network.state_dict())
        model.card = stored.card
        model._segmenters = stored.lungs, stored.lobes
        return model

    def use_segmenters(self, path: StrPath | None) -> None:
        """Takes the lung and lobe segmenters of a model file. A new model has those of the bundled one, None."""
        source = load_model(path)
        self._segmenters = source.lungs, source.lobes
        self.card = self.card.model_copy(update={"lungs_credit": source.card.lungs_credit})

    def _snapshot(self) -> StoredModel:
        if self._segmenters is None:
            self.use_segmenters(None)
        assert self._segmenters is not None
        with torch.random.fork_rng([]):  # Its initial weights must not move the caller's seed.
            network = DetectionNetwork(self.card.model, self.card.outputs)
        state = self.state_dict()
        network.load_state_dict({name: state[name] for name in network.state_dict()})
        has_masks, *has_type = (self.labels_seen > 0).tolist()
        calibration = self.card.calibration
        learnt = {
            "has_masks": calibration.has_masks or has_masks,
            "has_types": calibration.has_types or sum(has_type) > 1,
        }
        seen = tuple(sorted({*self.card.cases_seen, *map(reference_of_number, self._image_ids)}))
        card = self.card.model_copy(update={"calibration": calibration.model_copy(update=learnt), "cases_seen": seen})
        return StoredModel(network.eval(), self._segmenters[0], card, "", self._segmenters[1])

    def stored(self) -> StoredModel:
        """A copy of the model as it is now, as saving and loading it would give."""
        model = self._snapshot()
        content = model_bytes(model.network, model.lungs, model.card, model.lobes)
        return replace(model, sha256=hashlib.sha256(content).hexdigest(), content=content)

    def save(self, path: StrPath) -> None:
        """Writes a model file that `Detector.load`, `predict` and `export` accept.

        After training, call `nodulenet.training.calibrate` first, so that scores are probabilities. The file does not
        hold the further parts of a subclass; `state_dict` does.

        Args:
            path: The file, such as `model.safetensors`. An existing one is replaced.
        """
        model = self._snapshot()
        save_model(path, model.network, model.lungs, model.card, model.lobes)

    def pipeline(self, is_calibrated: bool = True, **inference: float) -> Pipeline:
        """The stages that `Detector` runs, on a copy of the present weights, with other `inference` settings."""
        model = self._snapshot()
        calibration = model.card.calibration
        changes = {
            "inference": model.card.inference.model_copy(update=inference),
            "calibration": calibration if is_calibrated else Calibration(has_masks=calibration.has_masks),
        }
        return replace(model, card=model.card.model_copy(update=changes)).pipeline().to(self.labels_seen.device)

    def forward(
        self, images: Tensor | Sequence[Tensor], targets: Sequence[Target] | None = None
    ) -> dict[str, Tensor] | list[dict[str, Tensor]]:
        """Computes the losses in training mode, and detects nodules in evaluation mode.

        Args:
            images: Hounsfield units in cubic voxels of `config.spacing_mm`, by default 1 mm, with the axes z, y, x.
                Either `[B, 1, D, H, W]` or a list of `[1, D, H, W]`, of any sizes.
            targets: In training mode, a dictionary for each image, of which only `boxes` is required:

                - `boxes` `[N, 6]`: `(z1, y1, x1, z2, y2, x2)` in voxels.
                - `masks` `[N, D, H, W]`: from 0 to 1. An empty one means that the nodule was not outlined.
                - `types` `[N]`: 0 solid, 1 part-solid, 2 non-solid, -1 unknown.
                - The name of each extra output, `[N]`: its value or NaN; for classes, the index or -1.
                - `ignore_boxes` `[M, 6]` and `ignore_mask` `[D, H, W]`: regions that are not known to be background.
                - `slice_mm`: the scan's original slice spacing.
                - `zoom`: how many times larger than `config.spacing_mm` this image's voxels are. With the default
                  architecture, a box over 27 voxels trains only the proposal head, so show masses zoomed out too.

        Returns:
            In training mode, the weighted scalar losses by name; their sum is the total. In evaluation mode, a
            dictionary for each image, best first: `boxes` `[K, 6]` in voxels, `scores` `[K]`, boolean `masks`
            `[K, D, H, W]`, `types` `[K]`, and each extra output `[K]`.
        """
        volumes = _volumes(images)
        if not self.training:
            return self._detect(volumes)
        if targets is None:
            raise UsageError("In training mode, give the targets too. To detect nodules, call model.eval() first.")
        hu, resolution, batch = self._prepared(volumes, targets)
        maps = self.feature_maps(hu, resolution)
        return self._losses(maps, resolution, batch) | self.extra_losses(maps, targets)

    def extra_losses(self, maps: FeatureMaps, targets: Sequence[Target]) -> dict[str, Tensor]:
        """Override this to train a head of your own.

        Args:
            maps: The backbone's maps of the batch. `maps.early` is `[B, backbone.early_width, D / 2, H / 2, W / 2]`.
            targets: The targets, as they were given.

        Returns:
            Further scalar losses by name. By default there are none.
        """
        return {}

    @not_compiled
    def _prepared(self, volumes: list[Tensor], targets: Sequence[Target]) -> tuple[Tensor, Tensor, TargetBatch]:
        device = volumes[0].device
        shapes = [list(volume.shape) for volume in volumes]
        shape = [round_up(max(sides), self.backbone.alignment) for sides in zip(*shapes)]
        batch = TargetBatch.of(targets, shapes, shape, self.card.outputs, device)
        hu = torch.cat([padded_to(volume[None], shape, "replicate") for volume in volumes])
        zooms = on_device([float(target.get("zoom", 1)) for target in targets], device)
        slice_mm = on_device([float(target.get("slice_mm", 0)) for target in targets], device)
        self._image_ids.update(int(target["scan_id"]) for target in targets if "scan_id" in target)
        return hu, resolution_features(zooms, slice_mm / (self.card.model.spacing_mm * zooms)), batch

    @not_compiled  # The number of RoIs changes at every step.
    def _losses(self, maps: FeatureMaps, resolution: Tensor, batch: TargetBatch) -> dict[str, Tensor]:
        criterion = self.criterion
        weights = criterion.config
        logits = objectness_logits(maps.proposal_map)
        deltas = box_deltas(maps.proposal_map).flatten(1, 3)
        cells = cell_targets(batch, maps.image.shape[2:])
        image, cell = cells.regressed.nonzero(as_tuple=True)
        true_deltas = self.proposal_head.encode(cells.cells[cell], cells.nearest[image, cell])
        proposals = self.proposal_head.decode(cells.cells.repeat(len(deltas), 1), deltas.detach().flatten(0, 1))
        rois, labels = self.roi_sampler.for_roi_head(batch, logits.detach(), proposals.view_as(deltas), cells)
        roi_logits = self.roi_head(maps.early, rois, resolution[rois[:, 0].long()])
        objectness = float_function(criterion.proposal)(logits.flatten(1), cells.positive, cells.negative.float())
        box = float_function(criterion.box)(
            deltas[image, cell], true_deltas, cells.regressed[image, cell], cells.positive
        )
        return {
            "proposal": weights.proposal * objectness,
            "box": weights.box * box,
            "roi": weights.roi * float_function(criterion.roi)(roi_logits, labels),
            **self._mask_head_losses(maps, resolution, batch),
        }

    def _mask_head_losses(self, maps: FeatureMaps, resolution: Tensor, batch: TargetBatch) -> dict[str, Tensor]:
        criterion = self.criterion
        weights = criterion.config
        rows, boxes, pairs = self.roi_sampler.for_mask_head(batch, resolution)
        images = batch.row_images[rows]
        logits, channels = self.outline(maps.early, maps.image, as_rois(images, boxes), resolution[images])
        wide = with_margin(boxes)
        masks = {place: mask for place, row in enumerate(rows.tolist()) if (mask := batch.masks[row]) is not None}
        size = self.card.model.mask_size
        truths = [
            roi_align(mask[None, None].float(), [wide[place, None]], size, 1.0, 1)[0] for place, mask in masks.items()
        ]
        truth = torch.cat([logits.new_zeros(0, size, size, size), *truths])
        volumes = volumes_of(logits.sigmoid(), wide)[pairs]
        agreement = float_function(criterion.agreement)(volumes, slice_voxels_of(resolution[images])[pairs])
        outlined = on_device(list(masks), logits.device).long()
        losses = {
            "mask": weights.mask * float_function(criterion.mask)(logits[outlined], truth),
            "agreement": weights.agreement * agreement,
        }
        labels = batch.labels[rows]
        outputs = self.card.outputs
        for output, own, own_labels in zip(outputs, channels.split([o.width for o in outputs], 1), labels.unbind(1)):
            losses[output.name] = weights.outputs * float_function(criterion.output)(output, own, own_labels)
        has_type = (labels[:, :1] == torch.arange(len(NODULE_TYPES), device=labels.device)).any(0)
        is_taught = torch.cat(
            [on_device([bool(masks) and weights.mask > 0], has_type.device), has_type & (weights.outputs > 0)]
        )
        self.labels_seen.masked_fill_(is_taught, 1)
        return losses

    @not_compiled
    @float_function
    @torch.no_grad()
    def _detect(self, volumes: list[Tensor]) -> list[dict[str, Tensor]]:
        pipeline = self.pipeline()
        detections = []
        for hu in volumes:
            spacing = hu.new_full([3], self.card.model.spacing_mm)
            found = pipeline.detect(hu, spacing, self.score_threshold, whole=True)
            if not found["scores"].isfinite().all():
                raise ModelError("The model gave scores that are not finite, so nothing can be said of this image.")
            kept = found["scores"] >= self.score_threshold
            detection = _on_voxels(found["boxes"][kept], found["masks"][kept], hu) | {"scores": found["scores"][kept]}
            for output in self.card.outputs:
                values = found[output.name][kept]
                detection[target_key(output)] = values.argmax(1) if output.kind == "classes" else values
            detections.append(detection)
        return detections


def _on_voxels(wide_boxes: Tensor, probabilities: Tensor, hu: Tensor) -> dict[str, Tensor]:
    """The `masks` on the voxels of `hu[D, H, W]`, and the tight `boxes` around them."""
    masks = hu.new_zeros(len(wide_boxes), *hu.shape, dtype=torch.bool)
    boxes = torch.empty_like(wide_boxes)
    for index, (box, shares) in enumerate(zip(wide_boxes, probabilities)):
        start, filled = fill_voxels(box, shares, extent_of(hu).long())
        voxels = filled.nonzero() + start
        masks[index][voxels.unbind(1)] = True
        boxes[index] = torch.cat([voxels.amin(0), voxels.amax(0) + 1])
    return {"boxes": boxes, "masks": masks}
