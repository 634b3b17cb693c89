"""The ClickHouse sink, which writes MergeTree tables over the HTTP interface."""
