"""What a model file says of itself, without torch."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

import safetensors

BUNDLED = Path(__file__).parents[1] / "weights" / "bundled.safetensors"
CARD_KEY = "nodulenet"


def cases_seen_by(path: str | None, sha256: str) -> set[str]:
    """The `reference` of each scan that a model has learnt from; none if its file is gone or has changed."""
    for place in map(Path, filter(None, [path, str(BUNDLED)])):
        with suppress(OSError, ValueError, KeyError, safetensors.SafetensorError):
            if hashlib.sha256(place.read_bytes()).hexdigest() == sha256:
                with safetensors.safe_open(place, "np") as file:
                    return set(json.loads(file.metadata()[CARD_KEY])["cases_seen"])
    return set()
