"""Keeps consumer groups and their offsets in the metadata store."""
