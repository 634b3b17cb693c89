"""Defines the byte layouts of what is kept in the object store."""
