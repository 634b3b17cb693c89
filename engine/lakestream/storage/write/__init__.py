"""Implements the write path: validate, buffer, upload, commit and answer."""
