"""SQL for what the whole cluster shares: its identity, catalog, leases and processes."""
