"""The typed settings. Each key's description here is its documentation: docs/config.md is made from them."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from pydantic import model_validator as validator

CONFIG_VERSION = 3
Share = Annotated[float, Field(ge=0, le=1)]


def _checked_pattern(pattern: Any) -> Any:
    try:
        return re.compile(str(pattern)).pattern if isinstance(pattern, str | int) else pattern
    except re.error as error:
        raise ValueError(f"it is not a valid regular expression ({error})") from error


Pattern = Annotated[str, BeforeValidator(_checked_pattern)]
NetworkPart = Literal["backbone", "proposal_head", "roi_head", "mask_head", "output_head"]


def is_import_path(backbone: object) -> bool:
    """Whether it names a class, as in `my_package.networks:MyBackbone`."""
    return isinstance(backbone, str) and re.fullmatch(r"[\w.]+:\w+", backbone) is not None


def _key(default: Any, description: str, **limits: Any) -> Any:
    return Field(default=default, description=description, **limits)


class Settings(BaseModel):
    """Immutable, and strict about unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class DataConfig(Settings):
    """Where the labelled scans are, and how they are split."""

    format: Literal["auto", "folder", "lidc", "monai", "nndetection", "decathlon", "dicom", "phantoms"] = _key(
        "auto",
        "The data set's layout, which `auto` recognises from its files. LUNA16 counts as `folder`, and "
        "nnU-Net as `decathlon`.",
    )
    root: Path | None = _key(None, "The data set's folder.")
    annotations: Path | None = _key(None, "The nodule table, if it is not `annotations.csv` in the root.")
    excluded: Path | None = _key(
        None, "The table of findings to ignore, if it is not `annotations_excluded.csv` in the root."
    )
    rejected: Path | None = _key(
        None, "The table of known false positives, if it is not `annotations_rejected.csv` in the root."
    )
    cases: Path | None = _key(
        None, "The table of scans, with their patients, splits and folds, if it is not `cases.csv` in the root."
    )
    partly_labelled: bool = _key(
        False, "Whether the lungs may contain unlabelled nodules. A column of `cases.csv` overrides this."
    )
    labels: Pattern | None = _key(None, "Which labels are lesions: a regular expression for their names or values.")
    columns: dict[str, str] = _key({}, "Your tables' names for the columns, such as `{seriesuid: LNDbID, coordX: x}`.")
    ball_masks: bool = _key(
        False,
        "Whether nnDetection labels that are perfect spheres train the mask head. They are usually not real outlines.",
    )
    datalist: Path | None = _key(None, "A MONAI datalist; its images are relative to the root.")
    box_frame: Literal["lps", "ras"] = _key("lps", "The frame of a MONAI datalist's boxes.")
    min_readers: PositiveInt = _key(3, "How many LIDC readers must have outlined a nodule. Other marks are ignored.")
    fold: NonNegativeInt | None = _key(None, "The fold to validate on; by default the data's own split, or fold 0.")
    folds: int = _key(5, "The number of folds to make, by patient, if the data defines none.", ge=2)
    phantoms: int = _key(6, "How many scans `format: phantoms` generates.", ge=2)
    cache: Path | None = _key(None, "Where preprocessed scans are kept; by default `~/.cache/nodulenet`.")


class ModelConfig(Settings):
    """The network's architecture."""

    spacing_mm: PositiveFloat = _key(1.0, "The voxel size to which scans are resampled.")
    window_hu: tuple[float, float] = _key((-1000.0, 600.0), "Values are clipped to this range.")
    backbone: str | dict[str, Any] = _key("unet", "`unet`, a JSON graph (as a file or inline), or `module:Class`.")
    widths: tuple[PositiveInt, ...] = _key((16, 32, 64), "U-Net channels at strides 2, 4, 8 and so on.", min_length=2)
    depths: tuple[PositiveInt, ...] = _key((2, 2, 1), "The number of residual blocks at each of those strides.")
    decoder_depth: PositiveInt = _key(1, "The number of residual blocks at each level of the decoder.")
    roi_size: int = _key(12, "The side of the RoI head's ROIAlign output, in cells.", ge=4, multiple_of=4)
    roi_widths: tuple[PositiveInt, PositiveInt, PositiveInt] = _key(
        (32, 64, 96), "The RoI head's channels at each of its three resolutions."
    )
    roi_depths: tuple[NonNegativeInt, NonNegativeInt] = _key(
        (1, 1), "The RoI head's residual blocks at its first two resolutions."
    )
    largest_box: PositiveFloat | None = _key(
        None,
        "A candidate with more voxels per side is downsampled to this size for the heads. The default is 5/3 "
        "of `roi_size`.",
    )
    mask_size: int = _key(16, "The side of the predicted mask, in cells.", ge=4, multiple_of=2)
    mask_width: PositiveInt = _key(16, "The mask head's channels at full resolution.")
    outputs: tuple[str, ...] = _key(
        ("calcified", "spiculated"), "Columns of the nodule table to learn, besides `type`."
    )
    output_width: NonNegativeInt = _key(
        32, "The channels of the head for the type and extra outputs. With 0, it uses only the mask's HU values."
    )
    condition_on_resolution: bool = _key(
        True, "Whether the heads are conditioned on the voxel size and the slice thickness."
    )
    dropout: float = _key(0.2, "The dropout before the outputs of the RoI head.", ge=0, lt=1)
    layer_norm: Literal["fused", "torch", "apex"] = _key("fused", "The implementation of LayerNorm in the heads.")
    recompute_segment: NonNegativeInt = _key(
        0, "Gradient checkpointing: keep only the input of every s-th block. 0 turns it off."
    )

    @validator(mode="after")
    def _agree(self) -> "ModelConfig":
        if len(self.widths) != len(self.depths):
            raise ValueError("widths and depths must be equally long")
        if self.window_hu[0] >= self.window_hu[1]:
            raise ValueError("window_hu must be [low, high]")
        return self


class InferenceConfig(Settings):
    """How a trained network searches a scan."""

    max_candidates: PositiveInt = _key(200, "The maximum number of proposals at each scale.")
    proposal_threshold: float = _key(0.15, "The objectness below which a candidate is dropped.", gt=0, lt=1)
    proposal_weight: Share = _key(0.3, "The proposal head's weight in the final logit. The RoI head has the rest.")
    nms_iou: Share = _key(0.1, "The IoU threshold of non-maximum suppression.")
    views: Literal[1, 2, 4, 8] = _key(4, "The number of mirrored views for test-time augmentation.")
    window: PositiveInt | None = _key(
        None,
        "The side of the window around a candidate, in voxels. The default is the heads' receptive field, up "
        "to `train.patch_size`.",
    )
    mass_zoom: NonNegativeFloat = _key(
        2.3, "Each coarser pass, which searches for masses, multiplies the voxel size by this. 0 turns them off."
    )
    mass_scales: PositiveInt = _key(2, "The number of such coarser scales.")
    smallest_mass_mm: PositiveFloat = _key(16.0, "The smallest candidate that the first coarser scale proposes.")
    large_mass_mm: PositiveFloat = _key(60.0, "The diameter above which `large_mass_lung_share` applies.")
    large_mass_lung_share: Share = _key(
        0.125,
        "The share of a large mass's volume that must be inside the lungs' outline. This leaves out the liver and the "
        "spleen.",
    )
    recenter_steps: NonNegativeInt = _key(5, "How many times a finding's window is centred again on its mask.")
    merge_parts: bool = _key(
        True,
        "Whether a finding inside a larger one is merged into it. Training turns this off unless it improves "
        "validation.",
    )
    tile: tuple[PositiveInt, PositiveInt, PositiveInt] = _key(
        (320, 320, 384), "The largest tile, in voxels (z, y, x). A tile is always at least three times `tile_margin`."
    )

    tile_margin: PositiveInt | None = _key(
        None,
        "The overlap on each side of a tile, in voxels. The default is the backbone's receptive field, with "
        "which tiling changes no result.",
    )

    @property
    def crowded_from(self) -> float:
        """With so many findings, the proposal stage may have had to drop some."""
        return self.max_candidates / 2

    @property
    def zooms(self) -> list[float]:
        """Each proposal pass's voxel size, over the model's own."""
        coarser_passes = self.mass_scales if self.mass_zoom else 0
        return [self.mass_zoom**scale for scale in range(1 + coarser_passes)]


class AugmentConfig(Settings):
    """How training patches are varied."""

    shift: float = _key(0.1875, "The largest translation, as a share of the patch's side.", ge=0, lt=0.5)
    rotate: Share = _key(
        0.65, "The share of patches that are rotated and scaled. The others are only mirrored and translated."
    )
    tumble: Share = _key(0.3, "The share of fully random 3D rotations. The others are mainly about z.")
    scale: tuple[PositiveFloat, PositiveFloat] = _key((0.8, 1.25), "The range of scaling.")
    stretch: NonNegativeFloat = _key(
        0.1, "The standard deviation of the log scale of each axis, for anisotropic stretching."
    )
    flip: bool = _key(True, "Whether patches are mirrored at random along each axis.")
    noise_hu: NonNegativeFloat = _key(70.0, "The largest standard deviation of added noise.")
    blur: Share = _key(0.35, "The share of patches that are blurred or sharpened in plane, to imitate other kernels.")
    thick_slices: Share = _key(0.3, "The share of patches that are averaged into slices of 2 to 5.6 mm.")
    edge: Share = _key(0.06, "The share of patches through which the scan's edge passes.")
    crop: Share = _key(0.25, "The share of patches that come from a small crop of the scan, with edge padding.")
    aeration: Share = _key(
        0.15, "The share of patches whose lung is made less or more dense, as by emphysema or breathing out."
    )
    intensity_hu: NonNegativeFloat = _key(40.0, "The largest shift in the values of air and of tissue.")
    paste: Share = _key(
        0.2,
        "The share of nodules that are warped and pasted into another lung. Large ones are often enlarged to masses.",
    )
    generate: Share = _key(
        0.35, "The share of nodules that are synthetic. They have every type and shape, and sizes of 4 to 125 mm."
    )


class LossConfig(Settings):
    """The weight of each loss in the total. docs/methods.md gives the formulas."""

    proposal: NonNegativeFloat = _key(1.0, "The focal loss of the proposal head's objectness.")
    box: NonNegativeFloat = _key(0.5, "The smooth L1 loss of the proposal head's boxes.")
    roi: NonNegativeFloat = _key(2.0, "The cross-entropy of the RoI head.")
    mask: NonNegativeFloat = _key(1.0, "The mask loss: soft Dice, plus the next two terms.")
    mask_cross_entropy: NonNegativeFloat = _key(3.0, "Within the mask loss, the cross-entropy of the cells.")
    mask_volume: NonNegativeFloat = _key(0.5, "Within the mask loss, the error in log volume.")
    agreement: NonNegativeFloat = _key(1.0, "The consistency loss between the volumes of the pairs of `train.twins`.")
    outputs: NonNegativeFloat = _key(0.3, "The loss of the type, and that of each extra output.")
    criterion: str | None = _key(
        None, "Your own subclass of `nodulenet.model.losses.NoduleNetLoss`, as `module:Class`."
    )


class TrainConfig(Settings):
    """The optimiser, the schedule, mining and validation."""

    steps: PositiveInt = _key(6000, "The number of optimiser steps.")
    epochs: PositiveInt | None = _key(None, "If set, replaces `steps`: an epoch shows each nodule once on average.")
    batch_size: PositiveInt = _key(32, "The number of patches in a forward pass, on each rank.")
    accumulate: PositiveInt = _key(1, "Gradient accumulation: the number of forward passes in a step.")
    patch_size: int = _key(32, "The side of a patch, in voxels.", ge=16, multiple_of=8)
    nodule_share: Share = _key(0.5, "The share of patches that are centred near a nodule.")
    mined_share: Share = _key(0.75, "The share of the background patches that are centred on a hard negative.")
    missed_weight: float = _key(4.0, "How many times more often a nodule is sampled if the model misses it.", ge=1)
    negative_rois: NonNegativeInt = _key(20, "The number of false proposals in a batch that the RoI head trains on.")
    mask_rois: NonNegativeInt = _key(14, "The maximum number of nodules in a batch that the mask head trains on.")
    twins: NonNegativeInt = _key(
        0, "The number of nodules in a batch that get a second augmented view, for the `agreement` loss."
    )
    optimizer: Literal["adamw", "sgd"] = _key("adamw", "The optimiser. `sgd` has a momentum of 0.9.")
    learning_rate: PositiveFloat = _key(2e-3, "The peak learning rate, which is followed by a cosine decay to zero.")
    warmup: Share = _key(0.03, "The share of the steps that are a linear warm-up.")
    weight_decay: NonNegativeFloat = _key(0.05, "The weight decay of convolutions and linear layers.")
    clip_norm: PositiveFloat | None = _key(5.0, "Gradients are clipped to this norm.")
    ema_decay: float = _key(
        0.999,
        "The decay of the exponential moving average (EMA) of the weights, which is what is validated and saved.",
        ge=0,
        lt=1,
    )
    roi_start: Share = _key(0.02, "The share of the steps after which the RoI head starts training.")
    mask_start: Share = _key(0.04, "The share of the steps after which the mask head starts training.")
    amp: Literal["auto", "off", "bf16", "fp16"] = _key(
        "auto",
        "Mixed precision. `auto` is bf16 if the hardware supports it, and otherwise fp16 on a GPU and off on a CPU.",
    )
    init_from: Path | Literal["bundled"] | None = _key(None, "A model file to fine-tune, or `bundled`.")
    segmenters: Path | None = _key(
        None, "A model file from which to take the lung and lobe segmenters. The default is the bundled model."
    )
    freeze: tuple[NetworkPart, ...] = _key((), "The parts whose weights and normalisation statistics are not trained.")
    mine_every: NonNegativeInt = _key(1000, "The steps between rounds of hard example mining. 0 turns mining off.")
    mine_cases: PositiveInt = _key(
        400, "The maximum number of training scans in each round of mining. Whole chests come first."
    )
    validate_every: PositiveInt = _key(1000, "The steps between validations.")
    false_positives: Literal[1, 2, 4] = _key(
        1, "The false positives per scan that the model's default threshold is fitted to."
    )
    keep: Literal["best", "last"] = _key("best", "Which validated weights become `model.safetensors`.")
    checkpoint_every: PositiveInt = _key(250, "The steps between checkpoints.")
    log_every: PositiveInt = _key(50, "The steps between log records.")
    max_bad_steps: PositiveInt = _key(
        20, "The run stops after this many consecutive steps with a non-finite loss or gradient."
    )
    workers: NonNegativeInt = _key(1, "The number of data-loading processes on each rank.")
    tap: tuple[str, ...] = _key((), "The names of modules at whose outputs the gradient is printed.")
    tap_rank: int = _key(0, "The rank that prints those gradients. A negative value means all ranks.")


class Config(Settings):
    """A whole training config."""

    version: Literal[1, 2, 3] = _key(CONFIG_VERSION, "The version of this format.")
    seed: NonNegativeInt = _key(0, "The random seed, for the initial weights and for sampling.")
    device: str = _key("auto", "`auto`, `cpu`, `cuda` or `cuda:N`.")
    credit: str = _key("", "The credit for the training data, which is stored in the model file.")
    data: DataConfig = Field(default_factory=DataConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    inference: InferenceConfig = Field(default_factory=InferenceConfig)
    augment: AugmentConfig = Field(default_factory=AugmentConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    loss: LossConfig = Field(default_factory=LossConfig)


class OutputCalibration(Settings):
    """An output's logits are multiplied by `scale`, and `biases` are added, one for each class or else one."""

    scale: PositiveFloat = 1.0
    biases: tuple[float, ...]


class SizeCalibration(Settings):
    """A diameter is multiplied by a factor that runs, on logarithmic axes, between those at two diameters."""

    diameters_mm: tuple[PositiveFloat, PositiveFloat] = (5.0, 20.0)
    factors: tuple[PositiveFloat, PositiveFloat] = (1.0, 1.0)


class Calibration(Settings):
    """What training measured, and prediction needs."""

    slope: PositiveFloat = 1.0
    intercept: float = 0.0
    thresholds: dict[float, float] = Field(default_factory=dict)  # false positives per scan: the score that gives it
    default_threshold: Share = 0.5
    has_masks: bool = True
    has_types: bool = True
    is_reliable: bool = True  # whether it rests on enough whole scans
    grading_threshold: Share = 0.2
    merge_threshold: Share = 0.3  # A finding with this score takes in its parts, even those that score higher.
    size: SizeCalibration = Field(default_factory=SizeCalibration)
    outputs: dict[str, OutputCalibration] = Field(default_factory=dict)  # by name
