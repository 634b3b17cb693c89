"""The metrics of tables.

They are labelled by table catalog, as streams are unbounded. A stream's figures are in its status.
Only `MISFITS` names streams, and those are few.
"""

from prometheus_client import Counter, Gauge, Histogram

RECORDS = Counter(
    "lakestream_table_records_total",
    "Records that tables have dealt with, by outcome, such as applied, filtered or dead_letter.",
    ["catalog", "outcome"],
)
RESCUED = Counter(
    "lakestream_table_rescued_values_total",
    "Values that went to the column __rescued, but for those that ordinary records cause.",
    ["catalog"],
)
MAX_MISFIT_SERIES = 100
MISFITS = Gauge(
    "lakestream_table_misfit_ratio",
    "The share of a stream's recent records that are bad or have rescued values, if it is high.",
    ["stream", "kind", "field", "hint"],
)
COMMITS = Histogram(
    "lakestream_table_commit_duration_seconds",
    "Commits to tables, with the writing of their files.",
    ["catalog"],
    buckets=(0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300),
)
FAILURES = Counter(
    "lakestream_table_failures_total",
    "Work on a table that failed, by kind: unavailable, conflict, suspended or upkeep.",
    ["catalog", "kind"],
)
LAG = Gauge(
    "lakestream_table_lag_seconds",
    "How long a table which is not paused has lacked a record, beyond its commit interval.",
    ["catalog"],
)
STREAMS = Gauge("lakestream_table_streams", "Streams that have a table.", ["catalog", "state"])
CATALOG_UP = Gauge(
    "lakestream_table_catalog_up", "Whether the last check reached the catalog.", ["catalog"]
)
