"""Opening the model files, configs and runs of earlier formats."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")

# What the keys that format 1 lacked stood at.
FORMAT_1_SETTINGS: dict[str, dict[str, Any]] = {
    "model": {"outputs": (), "output_width": 0, "condition_on_resolution": False},
    "inference": {"mass_scales": 1, "smallest_mass_mm": 25.0, "recenter_steps": 0, "merge_parts": False},
    "augment": {"aeration": 0.0, "generate": 0.0},
}
_FORMAT_1_WINDOW_MARGIN = 8  # voxels
_OLD_TYPE_HEAD = "roi_head.types."
# Renamed in version 0.4.
_RENAMED_KEYS = {
    "model": {"knows_grain": "condition_on_resolution"},
    "inference": {
        "screening_floor": "proposal_threshold",
        "screening_weight": "proposal_weight",
        "settle": "recenter_steps",
    },
    "train": {"average_decay": "ema_decay"},
}
_REMOVED_KEYS = {("inference", "review_masses")}
_RENAMED_MODULES = {"screening": "proposal_head", "grain": "resolution", "fine_grain": "fine_resolution"}


def _current_module_name(name: str) -> str:
    if name.startswith("backbone."):  # Its parts may be named by the user.
        return name
    return re.sub(r"\w+", lambda part: _RENAMED_MODULES.get(part[0], part[0]), name)


def with_current_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """The sections of a config or of a model's card, with today's names for keys and for modules."""
    current = dict(config)
    for section, renamed in _RENAMED_KEYS.items():
        if isinstance(config.get(section), dict):
            kept = {key: value for key, value in config[section].items() if (section, key) not in _REMOVED_KEYS}
            current[section] = {renamed.get(key, key): value for key, value in kept.items()}
    train = current.get("train")
    for key in ("freeze", "tap"):
        if isinstance(train, dict) and isinstance(train.get(key), list):
            train[key] = [_current_module_name(name) if isinstance(name, str) else name for name in train[key]]
    return current


def with_current_names(weights: Mapping[str, T]) -> dict[str, T]:
    """A network's weights of any earlier format, under today's names."""
    # In format 1 the type was part of the RoI head, which also stored its constants.
    moved = {name.replace(f"{_OLD_TYPE_HEAD}output.", "output_head.layers.0."): each for name, each in weights.items()}
    return {_current_module_name(name): each for name, each in moved.items() if not name.startswith(_OLD_TYPE_HEAD)}


def current_card(card: dict[str, Any]) -> dict[str, Any]:
    """A model's card of any earlier format, with the settings that the model was calibrated with."""
    card = with_current_keys(card)
    if card["format_version"] == 1:
        card |= {name: FORMAT_1_SETTINGS[name] | card[name] for name in ("model", "inference")}
        card["inference"]["window"] = 2 * card["model"]["roi_size"] + _FORMAT_1_WINDOW_MARGIN
        card["has_lung_net"] = False
    return card
