"""What a run keeps on disk: its config, checkpoints and logs."""

import io
import json
import os
import pickle
import shutil
from pathlib import Path
from typing import Any

import torch

from nodulenet.base.errors import ModelError, UsageError
from nodulenet.base.files import replacing, write_json, write_text
from nodulenet.base.migration import FORMAT_1_SETTINGS, weights_from_format_1
from nodulenet.core.config import Config
from nodulenet.core.nodule_outputs import TYPE
from nodulenet.io.config_file import config_keys, load_config, save_config

CHECKPOINT_VERSION = 2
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
)
_FIXED_SECTIONS = ("model", "inference", "augment", "train")
# Deleted in this order, so that a kill in between leaves a folder that can still be resumed.
_OWN_FILES = (
    "model.safetensors",
    "validation.csv",
    "starting.csv",
    "validation.json",
    "starting.json",
    "test",
    "checkpoints",
    "tensorboard",
    "log.jsonl",
    "config.yaml",
)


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


class RunFolder:
    """The files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model.safetensors"
        self.validation = path / "validation.csv"
        self.starting_marks = path / "starting.csv"
        self.test = path / "test"
        self._board: Any = None

    def checked(self, config: Config, resume: bool, overwrite: bool) -> Config:
        """The config to run with. Refuses to overwrite a run unasked, or to go on with other settings."""
        if not (resume or overwrite) and any((self.path / name).exists() for name in _OWN_FILES):
            raise UsageError(
                f"{self.path}: it holds a run. Resume it, overwrite it, or give another folder.",
                "--resume, --overwrite, -o",
            )
        if resume and self.model.exists() and not self._checkpoint("last").exists():
            raise UsageError(
                f"{self.path}: it has a model but no checkpoints/last.pt to resume from. Put best.pt in its place, "
                "or start a new run with train.init_from."
            )
        if resume and self._checkpoint("last").exists():
            return self._as_it_began(config)
        return config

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

    def clear(self) -> None:
        """Deletes the run's own files, and no others."""
        for name in _OWN_FILES:
            path = self.path / name
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def begin(self, config: Config, step: int) -> None:
        """Drops whatever was written after `step`, so that the folder is that of an unbroken run."""
        if step == 0:
            self.clear()
        for partial in [*self.path.glob(".partial-*"), *self.path.glob("checkpoints/.partial-*")]:
            partial.unlink()
        save_config(self.path / "config.yaml", config)
        log = self.path / "log.jsonl"
        lines = log.read_text().splitlines(keepends=True) if log.exists() else []
        whole_lines = [line for line in lines if line.endswith("\n")]
        write_text(log, "".join(line for line in whole_lines if json.loads(line)["step"] <= step))
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            return
        self._board = SummaryWriter(os.fspath(self.path / "tensorboard"), purge_step=step + 1)

    def log(self, step: int, values: dict[str, float]) -> None:
        """Appends a record to `log.jsonl`, and to TensorBoard if it is installed."""
        with open(self.path / "log.jsonl", "a") as file:
            file.write(json.dumps({"version": LOG_VERSION, "step": step, **values}) + "\n")
        if self._board:
            for name, value in values.items():
                self._board.add_scalar(name, value, step)

    def write_metrics(self, name: str, metrics: dict[str, float]) -> None:
        """Those of the `starting` model, or of the saved one's `validation`."""
        write_json(self.path / f"{name}.json", {"version": LOG_VERSION, "metrics": metrics})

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
        with replacing(self._checkpoint(name), durable=True) as partial:
            partial.write_bytes(buffer.getbuffer())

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
        if version == 1:
            state |= {name: weights_from_format_1(state[name]) for name in ("network", "average")}
            state["outputs"] = [TYPE.model_dump()]
        return state
