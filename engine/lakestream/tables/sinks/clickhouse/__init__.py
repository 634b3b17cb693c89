"""The CLICKHOUSE sink."""
