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
        raise ValueError(f"it is no regular expression ({error})") from error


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
        "auto", "The data set's layout; `auto` tells from the files. `folder` covers LUNA16, and `decathlon` nnU-Net."
    )
    root: Path | None = _key(None, "The data set's folder.")
    annotations: Path | None = _key(None, "The nodule table, if it is not `annotations.csv` in the root.")
    excluded: Path | None = _key(None, "Findings to ignore, if not `annotations_excluded.csv` in the root.")
    rejected: Path | None = _key(None, "Known false marks, if not `annotations_rejected.csv` in the root.")
    cases: Path | None = _key(None, "The case list, if not `cases.csv`: `seriesuid`, `patient`, `split`, `fold`.")
    partly_labelled: bool = _key(False, "The lungs may hold unlisted nodules. A column of the case list overrides it.")
    labels: Pattern | None = _key(None, "Which labels are lesions: a regular expression for their names or values.")
    columns: dict[str, str] = _key({}, "The tables' own names for columns, such as `{seriesuid: LNDbID, coordX: x}`.")
    ball_masks: bool = _key(False, "Learn from nnDetection labels that are perfect balls, which are usually stand-ins.")
    datalist: Path | None = _key(None, "A MONAI datalist; its images are relative to the root.")
    box_frame: Literal["lps", "ras"] = _key("lps", "The frame of a MONAI datalist's boxes.")
    min_readers: PositiveInt = _key(3, "LIDC readers who must outline a nodule; the other marks are ignored.")
    fold: NonNegativeInt | None = _key(None, "The fold to validate on; by default the data's own split, or fold 0.")
    folds: int = _key(5, "How many folds to make, by patient, of data that has none.", ge=2)
    phantoms: int = _key(6, "How many scans `format: phantoms` generates.", ge=2)
    cache: Path | None = _key(None, "Where preprocessed scans are kept; by default `~/.cache/nodulenet`.")


class ModelConfig(Settings):
    """The network's architecture."""

    spacing_mm: PositiveFloat = _key(1.0, "The voxel size that the network works at.")
    window_hu: tuple[float, float] = _key((-1000.0, 600.0), "Values are clipped to this range.")
    backbone: str | dict[str, Any] = _key("unet", "`unet`; a JSON graph, as a file or in place; or `module:Class`.")
    widths: tuple[PositiveInt, ...] = _key((16, 32, 64), "U-Net channels at strides 2, 4, 8 and so on.", min_length=2)
    depths: tuple[PositiveInt, ...] = _key((2, 2, 1), "Residual blocks at each of those strides.")
    decoder_depth: PositiveInt = _key(1, "Residual blocks at each stride on the way back up to 4.")
    roi_size: int = _key(12, "Cells a side that a candidate is pooled to.", ge=4, multiple_of=4)
    roi_widths: tuple[PositiveInt, PositiveInt, PositiveInt] = _key((32, 64, 96), "Channels of the second stage.")
    roi_depths: tuple[NonNegativeInt, NonNegativeInt] = _key((1, 1), "Its residual blocks at the first two widths.")
    largest_box: PositiveFloat | None = _key(
        None, "Voxels; the heads see a larger candidate zoomed out to this. By default 5/3 of `roi_size`."
    )
    mask_size: int = _key(16, "Cells a side of each box's mask.", ge=4, multiple_of=2)
    mask_width: PositiveInt = _key(16, "Channels of the mask head at full resolution.")
    outputs: tuple[str, ...] = _key(
        ("calcified", "spiculated"), "Columns of the nodule table to learn, besides `type`."
    )
    output_width: NonNegativeInt = _key(32, "Channels that outputs learn from the outline; 0 uses density alone.")
    condition_on_resolution: bool = _key(
        True, "Tell the heads how far an image is zoomed out, and how thick its slices are."
    )
    dropout: float = _key(0.2, "Dropout before the second stage's outputs.", ge=0, lt=1)
    layer_norm: Literal["fused", "torch", "apex"] = _key("fused", "Whose LayerNorm the heads use.")
    recompute_segment: NonNegativeInt = _key(0, "Keep only every s-th block's input and replay the rest; 0 is off.")

    @validator(mode="after")
    def _agree(self) -> "ModelConfig":
        if len(self.widths) != len(self.depths):
            raise ValueError("widths and depths must be equally long")
        if self.window_hu[0] >= self.window_hu[1]:
            raise ValueError("window_hu must be [low, high]")
        return self


class InferenceConfig(Settings):
    """How a trained network searches a scan."""

    max_candidates: PositiveInt = _key(200, "The most candidates that the proposal stage hands on, at each scale.")
    proposal_threshold: float = _key(0.15, "The objectness below which a candidate is dropped.", gt=0, lt=1)
    proposal_weight: Share = _key(0.3, "The proposal head's share of the final logit; the second stage has the rest.")
    nms_iou: Share = _key(0.1, "Of two boxes that overlap by more, the worse is dropped.")
    views: Literal[1, 2, 4, 8] = _key(4, "Mirrored views of a candidate that the heads average over.")
    window: PositiveInt | None = _key(
        None, "Voxels a side of a candidate's window; by default all that the heads can see, up to `train.patch_size`."
    )
    mass_zoom: NonNegativeFloat = _key(2.3, "Search again, this much coarser, for masses; 0 is off.")
    mass_scales: PositiveInt = _key(2, "How many times to do so, each `mass_zoom` coarser than the last.")
    smallest_mass_mm: PositiveFloat = _key(16.0, "The smallest candidate of the first such pass.")
    recenter_steps: NonNegativeInt = _key(5, "Times that a finding's window is centred again on its mask.")
    merge_parts: bool = _key(True, "Drop findings that lie inside a larger one, if that improves validation.")
    rescore_masses: bool = _key(True, "Score a mass again at its outline, and by how much of that is dense lung.")
    tile: tuple[PositiveInt, PositiveInt, PositiveInt] = _key(
        (320, 320, 384), "The largest tile, in voxels: z, y, x; but no less than three margins."
    )

    tile_margin: PositiveInt | None = _key(
        None, "Voxels that a tile reaches beyond its own part. The default, the backbone's reach, leaves no seam."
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

    shift: float = _key(0.1875, "How far a patch is off its target, as a share of its side.", ge=0, lt=0.5)
    rotate: Share = _key(0.65, "Share of patches turned and scaled; the others are only flipped and shifted.")
    tumble: Share = _key(0.3, "Share of those turned about any axis, and not mainly about z.")
    scale: tuple[PositiveFloat, PositiveFloat] = _key((0.8, 1.25), "The range of scaling.")
    stretch: NonNegativeFloat = _key(0.1, "The standard deviation of each axis's own log scale, in those patches.")
    flip: bool = _key(True, "Mirror along each axis at random.")
    noise_hu: NonNegativeFloat = _key(70.0, "The largest standard deviation of added noise.")
    blur: Share = _key(0.35, "Share of patches blurred or sharpened in plane, as by another kernel.")
    thick_slices: Share = _key(0.3, "Share of patches averaged into slices of 2 to 5.6 mm.")
    edge: Share = _key(0.06, "Share of patches in which the scan ends, through the nodule if there is one.")
    crop: Share = _key(0.25, "Share of patches cut from a small crop of the scan, beyond which its edge repeats.")
    aeration: Share = _key(0.15, "Share of patches whose lung is made emptier or denser, as by emphysema or a breath.")
    intensity_hu: NonNegativeFloat = _key(40.0, "The largest shift of air's and of tissue's value.")
    paste: Share = _key(0.2, "Share of nodules warped and pasted into another lung, large ones often as masses.")
    generate: Share = _key(0.35, "Share of nodules that are generated: of every type and shape, from 4 to 125 mm.")


class LossConfig(Settings):
    """The weight of each loss in the total. docs/library.md gives the formulas."""

    proposal: NonNegativeFloat = _key(1.0, "The focal loss of the proposal head's objectness.")
    box: NonNegativeFloat = _key(0.5, "The smooth L1 loss of its boxes.")
    roi: NonNegativeFloat = _key(2.0, "The cross-entropy of the RoI head.")
    mask: NonNegativeFloat = _key(1.0, "The mask loss: soft Dice, plus the next two terms.")
    mask_cross_entropy: NonNegativeFloat = _key(3.0, "Within the mask loss, the cross-entropy of the cells.")
    mask_volume: NonNegativeFloat = _key(0.5, "Within the mask loss, the error in log volume.")
    agreement: NonNegativeFloat = _key(1.0, "The difference in log volume between the pairs of `train.twins`.")
    outputs: NonNegativeFloat = _key(0.3, "The loss of the type, and that of each further output.")
    criterion: str | None = _key(
        None, "Your own subclass of `nodulenet.model.losses.NoduleNetLoss`, as `module:Class`."
    )


class TrainConfig(Settings):
    """The optimiser, the schedule, mining and validation."""

    steps: PositiveInt = _key(6000, "Optimiser steps.")
    epochs: PositiveInt | None = _key(None, "If set, replaces `steps`: an epoch shows each nodule once on average.")
    batch_size: PositiveInt = _key(32, "Patches in a forward pass, on each rank.")
    accumulate: PositiveInt = _key(1, "Forward passes in a step.")
    patch_size: int = _key(32, "Voxels a side of a patch.", ge=16, multiple_of=8)
    nodule_share: Share = _key(0.5, "Share of patches centred on a nodule.")
    mined_share: Share = _key(0.75, "Share of the other patches centred on a mined false positive.")
    missed_weight: float = _key(4.0, "How many times as often a nodule is shown if mining missed it.", ge=1)
    negative_rois: NonNegativeInt = _key(20, "The hardest false candidates of a batch that the second stage sees.")
    mask_rois: NonNegativeInt = _key(14, "The most nodules of a batch that the mask head sees.")
    twins: NonNegativeInt = _key(0, "Nodules of a batch that are added again, as by a second scan, to agree in volume.")
    optimizer: Literal["adamw", "sgd"] = _key("adamw", "`sgd` has momentum 0.9.")
    learning_rate: PositiveFloat = _key(2e-3, "The peak, reached after the warm-up; then a cosine to zero.")
    warmup: Share = _key(0.03, "Share of the run spent warming up.")
    weight_decay: NonNegativeFloat = _key(0.05, "On the weights of convolutions and linear layers.")
    clip_norm: PositiveFloat | None = _key(5.0, "The largest gradient norm.")
    ema_decay: float = _key(0.999, "Decay of the EMA of the weights, which is validated and saved.", ge=0, lt=1)
    roi_start: Share = _key(0.02, "Share of the run after which the second stage trains.")
    mask_start: Share = _key(0.04, "Share of the run after which the mask head trains.")
    amp: Literal["auto", "off", "bf16", "fp16"] = _key("auto", "`auto` is bf16 where hardware has it, else GPU fp16.")
    init_from: Path | Literal["bundled"] | None = _key(None, "A model file to fine-tune, or `bundled`.")
    segmenters: Path | None = _key(None, "A model file whose lung and lobe segmenters to use in place of the bundled.")
    freeze: tuple[NetworkPart, ...] = _key((), "Parts that keep their weights and their norms' statistics.")
    mine_every: NonNegativeInt = _key(1000, "Steps between searches for hard negatives; 0 is off.")
    mine_cases: PositiveInt = _key(400, "The most training cases searched each time, whole chests first.")
    validate_every: PositiveInt = _key(1000, "Steps between validations.")
    false_positives: Literal[1, 2, 4] = _key(1, "About how many a scan the default threshold gives.")
    keep: Literal["best", "last"] = _key("best", "Which validated weights become `model.safetensors`.")
    checkpoint_every: PositiveInt = _key(250, "Steps between checkpoints.")
    log_every: PositiveInt = _key(50, "Steps between log records.")
    max_bad_steps: PositiveInt = _key(20, "Non-finite steps in a row that stop the run.")
    workers: NonNegativeInt = _key(1, "Processes that cut patches, on each rank.")
    tap: tuple[str, ...] = _key((), "Modules, by name, whose output's gradient is printed.")
    tap_rank: int = _key(0, "The rank that prints them; all if negative.")


class Config(Settings):
    """A whole training config."""

    version: Literal[1, 2, 3] = _key(CONFIG_VERSION, "The version of this format.")
    seed: NonNegativeInt = _key(0, "Decides the first weights and every sample.")
    device: str = _key("auto", "`auto`, `cpu`, `cuda` or `cuda:N`.")
    credit: str = _key("", "Whose data the model was trained on; stored in the model file.")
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
    thresholds: dict[float, float] = Field(default_factory=dict)  # false positives a scan: the score that gives it
    default_threshold: Share = 0.5
    has_masks: bool = True
    has_types: bool = True
    is_reliable: bool = True  # whether it rests on enough whole scans
    grading_threshold: Share = 0.2
    merge_threshold: Share = 0.3  # A finding with this score takes in its parts, even those that score higher.
    size: SizeCalibration = Field(default_factory=SizeCalibration)
    outputs: dict[str, OutputCalibration] = Field(default_factory=dict)  # by name
