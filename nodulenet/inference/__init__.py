"""From a Scan to its Findings."""
