"""Logs on the two stores: writing, reading and their whole lifecycle."""
