"""Holds the SQL for what the whole cluster shares: its identity, format, leases and processes."""
