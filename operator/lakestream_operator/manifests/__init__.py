"""Reads manifests from files, and validates them without a cluster."""
