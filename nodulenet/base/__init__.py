"""Errors, whole-file writes, migrations, the terminal and ranks: nothing about CT."""
