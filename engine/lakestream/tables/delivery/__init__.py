"""Commits each stream's records to its table exactly once."""
