"""The model file: safetensors weights, with all that prediction needs as JSON in the header."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import pydantic
import safetensors
import safetensors.torch
import torch

from nodulenet import __version__
from nodulenet.config import Calibration, InferenceConfig, ModelConfig, Settings
from nodulenet.errors import ModelError
from nodulenet.files import StrPath, replacing
from nodulenet.findings import NOTICE
from nodulenet.model.network import NoduleNet
from nodulenet.pipeline.detection import Detection

FORMAT_VERSION = 1
BUNDLED = Path(__file__).parents[1] / "weights" / "bundled.safetensors"
_KEY = "nodulenet"


class ModelCard(Settings):
    format_version: int = FORMAT_VERSION
    package_version: str = __version__
    intended_use: str = NOTICE
    credit: str = ""
    model: ModelConfig
    inference: InferenceConfig
    calibration: Calibration


@dataclass(frozen=True)
class StoredModel:
    network: NoduleNet
    card: ModelCard
    sha256: str

    def detection(self) -> Detection:
        return Detection(self.network, self.card.model, self.card.inference, self.card.calibration)


def _digest(weights: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].numpy().tobytes())
    return digest.hexdigest()


def save_model(path: StrPath, network: NoduleNet, card: ModelCard) -> None:
    weights = {name: tensor.detach().cpu().contiguous() for name, tensor in network.state_dict().items()}
    # How a model was trained says nothing of what the machine that loads it has installed.
    portable = card.model.model_copy(update={"layer_norm": "fused", "recompute_segment": 0})
    content = card.model_copy(update={"model": portable}).model_dump(mode="json") | {"weights_sha256": _digest(weights)}
    with replacing(path, durable=True) as partial:
        partial.write_bytes(safetensors.torch.save(weights, {_KEY: json.dumps(content)}))


def _read(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    if not path.is_file():
        raise ModelError(f"{path}: there is no such model file. Give the model.safetensors that training wrote.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        with open(path, "rb") as raw:
            start = raw.read(9)
        if len(start) < 9 or start[8:] == b"{":
            raise ModelError(f"{path}: the model file is damaged ({error}). Copy it again.") from error
        return {}, {}


def load_model(path: StrPath | None = None, layer_norm: str = "fused") -> StoredModel:
    """Loads a model file, by default the bundled one. No code in the file is run."""
    path = BUNDLED if path is None else Path(path)
    weights, metadata = _read(path)
    if _KEY not in metadata:
        raise ModelError(
            f"{path}: this is not a nodulenet model (checkpoints and exports are not either). "
            "Give the model.safetensors that training wrote."
        )
    try:
        content = json.loads(metadata[_KEY])
        if content["format_version"] > FORMAT_VERSION:
            raise ModelError(
                f"{path}: the model has the newer format {content['format_version']}, and this nodulenet reads up to "
                f"{FORMAT_VERSION}. Upgrade nodulenet."
            )
        if content.pop("weights_sha256") != _digest(weights):
            raise ValueError("its weights do not match their checksum")
        content["model"]["layer_norm"] = layer_norm
        card = ModelCard.model_validate(content)
        with torch.random.fork_rng([]):  # The first weights are thrown away; they must not move the caller's seed.
            network = NoduleNet(card.model)
        network.load_state_dict(weights)
    except (ValueError, KeyError, TypeError, RuntimeError, pydantic.ValidationError) as error:
        raise ModelError(
            f"{path}: the model file is damaged ({' '.join(str(error).split())}). Copy it again."
        ) from error
    return StoredModel(network.eval(), card, hashlib.sha256(path.read_bytes()).hexdigest())
