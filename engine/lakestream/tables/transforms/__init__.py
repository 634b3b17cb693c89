"""Applies a policy's transform to decoded rows. It never changes the rows that it is given."""
