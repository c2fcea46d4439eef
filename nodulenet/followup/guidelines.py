"""A front door: the public name of `assessment/guidelines.py`."""

from nodulenet.assessment.guidelines import graded

__all__ = ["graded"]
