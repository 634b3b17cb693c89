"""Keeps a copy of the metadata store in the object store, from which it can be rebuilt."""
