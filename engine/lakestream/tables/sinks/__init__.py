"""The built-in sinks, and the pool that opens a sink for each TableCatalog."""
