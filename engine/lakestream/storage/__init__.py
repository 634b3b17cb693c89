"""Keeps logs in the metadata store and the object store: writes, reads, compacts and deletes."""
