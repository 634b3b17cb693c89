"""Holds the SQL for logs: their offsets, index entries, producers and objects."""
