"""The model file: safetensors weights, with all that prediction needs as JSON in the header."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pydantic
import safetensors
import safetensors.torch
import torch

from nodulenet.core.about import NOTICE, __version__
from nodulenet.core.config import Calibration, InferenceConfig, ModelConfig, Settings, is_import_path
from nodulenet.core.errors import ModelError, UsageError
from nodulenet.core.files import StrPath, replacing
from nodulenet.core.migration import current_card, with_current_names
from nodulenet.core.nodule_outputs import TYPE, Output
from nodulenet.io.model_header import BUNDLED, CARD_KEY
from nodulenet.model.lobe_net import LobeNet
from nodulenet.model.lung_net import LungNet
from nodulenet.model.network import DetectionNetwork
from nodulenet.model.pipeline.stages import Pipeline

FORMAT_VERSION = 4
ALLOWED_IMPORT = "NODULENET_ALLOW_IMPORT"  # a variable of the environment, so that it reaches every process
_LENGTH_BYTES = 8  # A safetensors file starts with its header's length, and then its JSON.
_LUNGS = "lungs."
_LOBES = "lobes."


class ModelCard(Settings):
    """All that a model file holds besides its weights."""

    format_version: int = FORMAT_VERSION
    package_version: str = __version__
    intended_use: str = NOTICE
    credit: str = ""
    model: ModelConfig
    inference: InferenceConfig
    calibration: Calibration
    outputs: tuple[Output, ...] = (TYPE,)
    has_lung_net: bool = True
    lungs_credit: str = ""
    has_lobe_net: bool = False
    training: dict[str, Any] | None = None  # its last run's config with the seed, less the data's paths
    cases_seen: tuple[str, ...] = ()  # the `reference` of each scan that it, or a starting model, learnt from


@dataclass(frozen=True)
class StoredModel:
    """A model file's networks and card. Format 1 has no lung segmenter, and formats before 3 none for lobes."""

    network: DetectionNetwork
    lungs: LungNet | None
    card: ModelCard
    sha256: str
    lobes: LobeNet | None = None
    content: bytes = field(default=b"", repr=False)  # of its file, which may have moved or changed since

    def pipeline(self) -> Pipeline:
        """All its stages as one module, ready for inference."""
        card = self.card
        return Pipeline(self.network, self.lungs, card.model, card.inference, card.outputs, card.calibration)


def weights_digest(weights: dict[str, torch.Tensor]) -> str:
    """A checksum of the tensors' values, in the order of their names."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].numpy().tobytes())
    return digest.hexdigest()


def model_bytes(network: DetectionNetwork, lungs: LungNet | None, card: ModelCard, lobes: LobeNet | None) -> bytes:
    """The content of a model file in today's format."""
    state = network.state_dict()
    if lungs:
        state |= lungs.state_dict(prefix=_LUNGS)
    if lobes:
        state |= lobes.state_dict(prefix=_LOBES)
    weights = {name: tensor.detach().cpu().contiguous() for name, tensor in state.items()}
    # How a model was trained says nothing of what the machine that loads it has installed.
    portable = card.model.model_copy(update={"layer_norm": "fused", "recompute_segment": 0})
    current = {
        "format_version": FORMAT_VERSION,
        "model": portable,
        "has_lung_net": lungs is not None,
        "has_lobe_net": lobes is not None,
    }
    content = card.model_copy(update=current).model_dump(mode="json") | {"weights_sha256": weights_digest(weights)}
    return safetensors.torch.save(weights, {CARD_KEY: json.dumps(content)})


def save_model(
    path: StrPath, network: DetectionNetwork, lungs: LungNet | None, card: ModelCard, lobes: LobeNet | None = None
) -> None:
    """Writes a model file, whole or not at all."""
    with replacing(path, durable=True) as partial:
        partial.write_bytes(model_bytes(network, lungs, card, lobes))


def _read(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    if not path.is_file():
        raise ModelError(f"{path}: there is no such model file. Give the model.safetensors that training wrote.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        with open(path, "rb") as raw:
            start = raw.read(_LENGTH_BYTES + 1)
        if start[_LENGTH_BYTES:] in (b"", b"{"):
            raise ModelError(f"{path}: the model file is damaged ({error}). Copy it again.") from error
        return {}, {}


def load_model(path: StrPath | None = None, layer_norm: str = "fused", allow_import: object = None) -> StoredModel:
    """Loads a model file, by default the bundled one. No code in the file is run.

    A backbone that it names is imported only if `allow_import`, or the variable NODULENET_ALLOW_IMPORT, names it too.
    """
    if layer_norm not in ("fused", "torch", "apex"):
        raise UsageError(f"There is no LayerNorm '{layer_norm}'. Choose fused, torch or apex.")
    path = BUNDLED if path is None else Path(path)
    weights, metadata = _read(path)
    if CARD_KEY not in metadata:
        raise ModelError(
            f"{path}: this is not a nodulenet model (checkpoints and exports are not either). "
            "Give the model.safetensors that training wrote."
        )
    try:
        content = json.loads(metadata[CARD_KEY])
        if content["format_version"] > FORMAT_VERSION:
            raise ModelError(
                f"{path}: the model has the newer format {content['format_version']}, and this nodulenet reads up to "
                f"{FORMAT_VERSION}. Upgrade nodulenet."
            )
        if content.pop("weights_sha256") != weights_digest(weights):
            raise ValueError("its weights do not match their checksum")
        if content["format_version"] < FORMAT_VERSION:
            content = current_card(content)
            weights = with_current_names(weights)
        content["model"]["layer_norm"] = layer_norm
        card = ModelCard.model_validate(content)
        backbone = card.model.backbone
        if is_import_path(backbone) and backbone not in (allow_import, *os.environ.get(ALLOWED_IMPORT, "").split(",")):
            raise ModelError(
                f"{path}: its backbone is the class {backbone}, and importing that runs its code. "
                f"If you trust it, set {ALLOWED_IMPORT}={backbone}."
            )
        with torch.random.fork_rng([]):  # The first weights are thrown away; they must not move the caller's seed.
            network = DetectionNetwork(card.model, card.outputs)
            lungs = LungNet().eval() if card.has_lung_net else None
            lobes = LobeNet().eval() if card.has_lobe_net else None
        for prefix, segmenter in ((_LUNGS, lungs), (_LOBES, lobes)):
            if segmenter:
                segmenter.load_state_dict({name: weights.pop(prefix + name) for name in segmenter.state_dict()})
        network.load_state_dict(weights)
    except (ValueError, KeyError, TypeError, RuntimeError, pydantic.ValidationError) as error:
        raise ModelError(
            f"{path}: the model file is damaged ({' '.join(str(error).split())}). Copy it again."
        ) from error
    stored = path.read_bytes()
    return StoredModel(network.eval(), lungs, card, hashlib.sha256(stored).hexdigest(), lobes, stored)
