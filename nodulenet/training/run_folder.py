"""What a run keeps on disk: its config, checkpoints and logs."""

import io
import json
import os
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nodulenet.core.config import Config
from nodulenet.core.errors import ModelError, UsageError
from nodulenet.core.files import json_text, leftover_partials
from nodulenet.core.manifest import EarlierFiles, Manifest
from nodulenet.core.migration import FORMAT_1_SETTINGS, with_current_names
from nodulenet.core.nodule_outputs import TYPE
from nodulenet.core.output_kinds import EVALUATION_FILES, PREDICTIONS
from nodulenet.evaluation.summary import SEEN_KEY
from nodulenet.io.config_file import config_keys, load_config, save_config
from nodulenet.io.csv_writer import write_marks
from nodulenet.io.marks import Prediction
from nodulenet.model.nodulenet import LABEL_KINDS
from nodulenet.training.starting_point import with_starting_architecture

CHECKPOINT_VERSION = 3
LOG_VERSION = 1
# These may differ when a run goes on. The data's place may too, since its content is compared instead.
_FREE_KEYS = (
    "version",
    "data.",
    "device",
    "credit",
    "model.recompute_segment",
    "model.layer_norm",
    "train.workers",
    "train.tap",
    "train.log_every",
    "train.checkpoint_every",
    "train.max_bad_steps",
    "train.init_from",
    "train.segmenters",
)
_FIXED_SECTIONS = ("model", "inference", "augment", "train", "loss")
# Deleted in this order, so that a kill in between leaves a folder that can still be resumed.
_RUN_FILES = (
    "model.safetensors",
    "validation.csv",
    "starting.csv",
    "validation.json",
    "starting.json",
    *(f"test/{name}" for name in (PREDICTIONS, *EVALUATION_FILES)),
    "checkpoints/best.pt",
    "checkpoints/last.pt",
    "log.jsonl",
    "config.yaml",
)
POOLED_FILES = ("validation.csv", *EVALUATION_FILES)  # of a cross-validation
_EVENT_FILES = "tensorboard/events.out.tfevents.*"


def _is_run(path: Path) -> bool:
    """Whether a folder has a log, and a config with every key spelt out, as only a run writes it."""
    with suppress(OSError):
        config = (path / "config.yaml").read_bytes()
        return (path / "log.jsonl").exists() and all(key in config for key in (b"max_bad_steps:", b"tap_rank:"))
    return False


def _event_files(path: Path) -> set[str]:
    return {file.relative_to(path).as_posix() for file in path.glob(_EVENT_FILES)}


def _earlier_files(path: Path) -> EarlierFiles:
    if _is_run(path):
        return dict.fromkeys([*_RUN_FILES, *_event_files(path)])
    return dict.fromkeys(POOLED_FILES if any(map(_is_run, path.glob("fold-*"))) else ())


def _value(config: Config, key: str) -> Any:
    section, _, name = key.partition(".")
    return getattr(getattr(config, section), name) if name else getattr(config, section)


def _with_unset_keys(config: Config, sections: dict[str, dict[str, Any]]) -> Config:
    """Gives the keys that a config leaves to their defaults these values instead."""
    changed = {}
    for name, values in sections.items():
        section = getattr(config, name)
        unset = {key: value for key, value in values.items() if key not in section.model_fields_set}
        changed[name] = section.model_copy(update=unset)
    return config.model_copy(update=changed)


def _input_files(config: Config, with_starting_model: bool) -> list[Path]:
    values = [*dict(config.data).values(), config.train.segmenters, with_starting_model and config.train.init_from]
    return [value for value in values if isinstance(value, Path)]


class RunFolder:
    """The files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model.safetensors"
        self.validation = path / "validation.csv"
        self.starting_marks = path / "starting.csv"
        self.manifest = Manifest(path, partial(_earlier_files, path))
        self._board: Any = None
        self._own_events: set[str] = set()

    def checked(self, config: Config, resume: bool, overwrite: bool) -> Config:
        """The config to run with. Refuses to overwrite a run unasked, or to go on with other settings."""
        is_resumed = resume and self._checkpoint("last").exists()
        self.manifest.check_free(_RUN_FILES, _input_files(config, with_starting_model=not is_resumed))
        if not (resume or overwrite) and not set(_RUN_FILES).isdisjoint(self.manifest.names()):
            raise UsageError(
                f"{self.path} already contains a training run. Resume it, overwrite it, or give another folder.",
                "--resume, --overwrite, -o",
            )
        if resume and self.model.exists() and not self._checkpoint("last").exists():
            raise UsageError(
                f"{self.path}: it has a model but no checkpoints/last.pt to resume from. Put best.pt in its place, "
                "or start a new run with train.init_from."
            )
        return self._as_it_began(config) if is_resumed else with_starting_architecture(config)

    def _as_it_began(self, config: Config) -> Config:
        before = load_config(self.path / "config.yaml")
        if before.version == 1:
            before = _with_unset_keys(before, FORMAT_1_SETTINGS)
        # Defaults may have changed since the run began.
        config = _with_unset_keys(config, {name: dict(getattr(before, name)) for name in _FIXED_SECTIONS})
        fixed = [key for key in config_keys() if not key.startswith(_FREE_KEYS)]
        changed = [f"{key}={_value(before, key)}" for key in fixed if _value(before, key) != _value(config, key)]
        if changed:
            raise UsageError(
                f"{self.path}: the run had {', '.join(changed)}. Resume with {self.path}/config.yaml.", "--config"
            )
        return config

    def keep_config(self) -> None:
        """For a run whose config is the input of the run that replaces it. That file is then kept beside the new."""
        if "config.yaml" in self.manifest.names():
            self.manifest.disown("config.yaml")

    def clear(self) -> None:
        """Deletes the run's own files, and no others."""
        for name in (*sorted(_event_files(self.path)), *_RUN_FILES):
            self.manifest.remove(name)

    def begin(self, config: Config, step: int) -> None:
        """Drops whatever was written after `step`, so that the folder is that of an unbroken run."""
        if step == 0:
            self.clear()
        for leftover in [*leftover_partials(self.path), *leftover_partials(self.path / "checkpoints")]:
            leftover.unlink()
        with self.manifest.writing("config.yaml") as file:
            save_config(file, config)
        log = self.path / "log.jsonl"
        lines = log.read_text().splitlines(keepends=True) if log.exists() else []
        whole_lines = [line for line in lines if line.endswith("\n")]
        self.manifest.write_text("log.jsonl", "".join(line for line in whole_lines if json.loads(line)["step"] <= step))
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            return
        before = _event_files(self.path)
        self._board = SummaryWriter(os.fspath(self.path / "tensorboard"), purge_step=step + 1)
        self._own_events = _event_files(self.path) - before
        self._record_events()

    def _record_events(self) -> None:
        self._board.flush()
        for name in self._own_events:
            self.manifest.add(name)

    def log(self, step: int, values: dict[str, float]) -> None:
        """Appends a record to `log.jsonl`, and to TensorBoard if it is installed."""
        self.manifest.append_text("log.jsonl", json.dumps({"version": LOG_VERSION, "step": step, **values}) + "\n")
        if self._board:
            for name, value in values.items():
                self._board.add_scalar(name, value, step)
            self._record_events()

    def write_marks(self, name: str, marks: Mapping[str, Sequence[Prediction]]) -> None:
        """Writes a table of each case's marks."""
        with self.manifest.writing(name) as file:
            write_marks(file, marks)

    def write_metrics(self, name: str, metrics: dict[str, float], seen: Sequence[str]) -> None:
        """Those of the `starting` model, or of the saved one's `validation`, with the `seen` cases left out."""
        content = {"version": LOG_VERSION, "metrics": metrics, SEEN_KEY: list(seen)}
        self.manifest.write_text(f"{name}.json", json_text(content))

    def metrics(self, name: str) -> dict[str, float]:
        """As they were written; none if they were not."""
        path = self.path / f"{name}.json"
        return json.loads(path.read_bytes())["metrics"] if path.exists() else {}

    def close(self) -> None:
        """Flushes and closes TensorBoard's file."""
        if self._board:
            self._board.close()

    def _checkpoint(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.pt"

    def save_checkpoint(self, name: str, state: dict[str, Any]) -> None:
        """Replaces `checkpoints/NAME.pt`, whole or not at all."""
        buffer = io.BytesIO()  # torch's own writer would hide a full disk behind a RuntimeError.
        torch.save({"format_version": CHECKPOINT_VERSION, **state}, buffer)
        with self.manifest.writing(f"checkpoints/{name}.pt", durable=True) as file:
            file.write_bytes(buffer.getbuffer())

    def load_checkpoint(self, name: str) -> dict[str, Any] | None:
        """`checkpoints/NAME.pt` on the CPU, brought up to the present format; None if there is none."""
        path = self._checkpoint(name)
        if not path.exists():
            return None
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
            version = state["format_version"]
        except (RuntimeError, OSError, EOFError, KeyError, pickle.UnpicklingError) as error:
            raise ModelError(f"{path}: the checkpoint is damaged or foreign. Put best.pt in its place.") from error
        if version > CHECKPOINT_VERSION:
            raise ModelError(f"{path}: the checkpoint has the newer format {version}. Upgrade nodulenet.")
        if version < CHECKPOINT_VERSION:
            added = {"labels_seen": torch.zeros(LABEL_KINDS)}
            for old, new in (("network", "network"), ("average", "ema")):
                state[new] = with_current_names(state.pop(old)) | added
        if version == 1:
            state["outputs"] = [TYPE.model_dump()]
        return state
