"""Reads a source cluster and its registry. Nothing here sends a request that changes them."""
