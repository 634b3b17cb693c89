"""Applies retention, and deletes the objects that nothing points to."""
