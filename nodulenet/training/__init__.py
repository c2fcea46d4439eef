"""Training: a data set and a calibration for your own loop, and in `runs` the loop that the command uses."""

from nodulenet.training.calibration import calibrate
from nodulenet.training.dataset import PatchDataset, collate

__all__ = ["PatchDataset", "calibrate", "collate"]
