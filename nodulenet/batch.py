"""A front door: the public names of `jobs/batch.py`."""

from nodulenet.jobs.batch import Options, Outcome, predict_batch

__all__ = ["Options", "Outcome", "predict_batch"]
