"""A front door: the public names of `jobs/patients.py`."""

from nodulenet.jobs.patients import Comparison, compare_batch

__all__ = ["Comparison", "compare_batch"]
