"""The schema registry, and record values as Arrow."""
