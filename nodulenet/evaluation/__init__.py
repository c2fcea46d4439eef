"""Scoring predictions by the LUNA16 rules."""
