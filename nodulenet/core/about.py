"""The package's version, and the notice that every result carries."""

__version__ = "0.4.0"
NOTICE = "Research software, not a medical device. Not for clinical decisions."
