"""Checks a cluster's stores, and brings them back in step after a restore."""
