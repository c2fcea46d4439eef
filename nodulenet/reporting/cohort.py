"""A front door: the public names of a results folder's tables."""

from nodulenet.reporting.outcome import Outcome
from nodulenet.results.folder import collect

__all__ = ["Outcome", "collect"]
