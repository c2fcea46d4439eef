"""The nouns: Scan, Grid, Nodule with its attributes, Findings, and the settings."""
