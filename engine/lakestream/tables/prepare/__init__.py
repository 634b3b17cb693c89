"""Turns a block of records into rows and deletions. It writes nothing."""
