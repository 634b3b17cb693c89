"""Holds one process's view of what the cluster shares: stores, clock, catalog and leases."""
