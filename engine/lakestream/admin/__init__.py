"""Applies an operator's changes to the catalog, and reports on the cluster and its tables."""
