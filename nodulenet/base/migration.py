"""What it takes to open the model files and runs of earlier formats as they were."""

from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")

# What the keys that format 1 lacked stood at.
FORMAT_1_SETTINGS: dict[str, dict[str, Any]] = {
    "model": {"outputs": (), "output_width": 0, "knows_grain": False},
    "inference": {
        "mass_scales": 1,
        "smallest_mass_mm": 25.0,
        "settle": 0,
        "merge_parts": False,
        "review_masses": False,
    },
    "augment": {"aeration": 0.0, "generate": 0.0},
}
_FORMAT_1_WINDOW_MARGIN = 8  # voxels
_OLD_TYPE_HEAD = "roi_head.types."


def weights_from_format_1(weights: Mapping[str, T]) -> dict[str, T]:
    """The type was part of the RoI head, and stored its constants."""
    renamed = {
        name.replace(f"{_OLD_TYPE_HEAD}output.", "output_head.layers.0."): tensor for name, tensor in weights.items()
    }
    return {name: tensor for name, tensor in renamed.items() if not name.startswith(_OLD_TYPE_HEAD)}


def card_from_format_2(card: dict[str, Any]) -> dict[str, Any]:
    """A model's card, with the settings that it was calibrated with."""
    return card | {"inference": {"review_masses": False} | card["inference"]}


def card_from_format_1(card: dict[str, Any]) -> dict[str, Any]:
    """A model's card, with the settings that format 1 had no keys for."""
    sections = {name: FORMAT_1_SETTINGS[name] | card[name] for name in ("model", "inference")}
    sections["inference"]["window"] = 2 * card["model"]["roi_size"] + _FORMAT_1_WINDOW_MARGIN
    return card | sections | {"has_lung_net": False}
