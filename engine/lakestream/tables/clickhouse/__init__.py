"""The CLICKHOUSE sink."""

from lakestream.tables.clickhouse.catalog import ClickHouseSink

__all__ = ["ClickHouseSink"]
