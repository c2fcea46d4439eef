"""What a model file says of itself, without torch."""

import json
from pathlib import Path

import safetensors

BUNDLED = Path(__file__).parents[1] / "weights" / "bundled.safetensors"
CARD_KEY = "nodulenet"


def cases_seen_by(path: Path) -> set[str]:
    """The `reference` of each scan that a model has learnt from. Formats before 3 record none."""
    with safetensors.safe_open(path, "np") as file:
        return set(json.loads(file.metadata()[CARD_KEY]).get("cases_seen", ()))
