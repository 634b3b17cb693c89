"""Implements the read path: from an offset to record batches, through the index and the caches."""
