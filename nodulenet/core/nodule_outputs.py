"""What a model says of each nodule besides its place and outline. A model file declares these."""

from typing import Literal

import numpy as np

from nodulenet.core.config import Settings
from nodulenet.core.nodule import NODULE_TYPES

Value = float | str
BUILT_IN = ("calcified", "spiculated")  # Each is a field of `Nodule`.
_REPORTED_DECIMALS = 4


class Output(Settings):
    """One of some `classes`, the probability of a yes, or a number that the network learns in units of `spread`."""

    name: str
    kind: Literal["classes", "probability", "number"]
    classes: tuple[str, ...] = ()
    mean: float = 0.0
    spread: float = 1.0

    @property
    def width(self) -> int:
        """How many channels the network gives it: one for each class, or else one."""
        return len(self.classes) or 1

    def value(self, channels: np.ndarray) -> Value:
        """What is reported for one nodule's channels from the pipeline: the likeliest class, or the number."""
        if self.kind == "classes":
            return self.classes[int(channels.argmax())]
        return round(float(channels), _REPORTED_DECIMALS)


TYPE = Output(name="type", kind="classes", classes=NODULE_TYPES)
