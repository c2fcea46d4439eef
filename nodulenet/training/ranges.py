"""The ranges that random parameters are drawn from."""

from typing import NamedTuple

import numpy as np


class Range(NamedTuple):
    """Two limits, in the unit that its name or its comment gives."""

    low: float
    high: float

    def draw(self, rng: np.random.Generator) -> float:
        """A value, with all equally likely."""
        return rng.uniform(self.low, self.high)

    def draw_log(self, rng: np.random.Generator) -> float:
        """A value, with all ratios equally likely."""
        return float(np.exp(rng.uniform(np.log(self.low), np.log(self.high))))

    def draw_mostly_low(self, rng: np.random.Generator) -> float:
        """A value that lies in the lowest quarter of the range half of the time."""
        return self.low + (self.high - self.low) * rng.random() ** 2
