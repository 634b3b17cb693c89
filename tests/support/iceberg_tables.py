"""Iceberg tables that a test writes through the sink, and reads or changes as others would."""

import contextlib
import time
import warnings
from unittest import mock

import polars
from pyiceberg.catalog.sql import SqlCatalog

from lakestream.tables.sink import Layout
from lakestream.tables.sinks.iceberg import writer
from lakestream.tables.sinks.iceberg.sink import IcebergSink
from tests.support import duck
from tests.support.commits import NAME, ORDERS, outside
from tests.support.http_port import serving_http

HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS


class Clock:
    """Sets this process's clock ahead of the machine's."""

    def __init__(self, monkeypatch):
        self.ahead_ms = 0
        real = time.time
        monkeypatch.setattr(time, "time", lambda: real() + self.ahead_ms / 1000)


@contextlib.contextmanager
def as_the_release_wrote():
    """Inside it, data files are named, encoded and described as the first release did that."""
    metrics, parquet = writer.Writer._metrics, writer.pq.ParquetWriter

    def no_nans(*arguments):
        return {**metrics(*arguments), "nan_value_counts": None}

    def pages_v2(*arguments, **options):
        return parquet(*arguments, **{**options, "data_page_version": "2.0"})

    with (
        mock.patch.object(writer, "DATA_SUFFIX", ".parquet"),
        mock.patch.object(writer.Writer, "_metrics", no_nans),
        mock.patch.object(writer.pq, "ParquetWriter", pages_v2),
    ):
        yield


def serve(background, engine, *, authenticated=False, **options):
    """Serves the built-in catalog, and gives its URL."""
    url = background.enter(serving_http(engine, authentication=authenticated, **options))
    return f"{url}/iceberg"


class SqlLake:
    """A SQL catalog in a folder: the sink, and other people's access to the same tables."""

    def __init__(self, folder):
        self.folder = folder / "warehouse"
        self.values = {"uri": f"sqlite:///{folder}/lake.db", "warehouse": f"file://{self.folder}"}
        self.sink = IcebergSink(outside(self.values))
        self.catalog = SqlCatalog("lake", **self.values)
        self.db = duck.shared()

    def close(self):
        self.sink.close()
        self.catalog.close()

    def create(self, schema=ORDERS, **layout):
        return self.sink.create(NAME, schema, Layout(**layout), "claim")

    def load(self, **layout):
        return self.sink.load(NAME, Layout(**layout))

    def restarted(self, properties=None):
        """A new sink, which has yet to sweep."""
        self.sink.close()
        self.sink = IcebergSink(outside(self.values, properties))
        return self

    def arranged(self, **layout):
        table = self.load(**layout)
        table.arrange()
        return table

    def theirs(self):
        return self.catalog.load_table((NAME.namespace, NAME.name))

    def query(self, columns="*", rest="ORDER BY __offset"):
        scan = duck.iceberg_scan(self.theirs().metadata_location)
        return duck.rows(self.db, f"SELECT {columns} FROM {scan} {rest}")

    def values_of(self, *columns):
        """Tuples in offset order, on which DuckDB, PyIceberg and Polars agree."""
        table = self.theirs()
        with warnings.catch_warnings():  # Polars advertises an optional plugin.
            warnings.simplefilter("ignore", polars.exceptions.PerformanceWarning)
            by_polars = polars.scan_iceberg(table).sort("__offset").collect().to_dicts()
        readings = [
            self.query(),
            table.scan().to_arrow().sort_by("__offset").to_pylist(),
            by_polars,
        ]
        first, *others = ([tuple(row[c] for c in columns) for row in rows] for rows in readings)
        assert others == [first, first]
        return first

    def snapshot_ids(self):
        return [snapshot.snapshot_id for snapshot in self.theirs().snapshots()]

    def data_files(self):
        return [task.file for task in self.theirs().scan().plan_files()]

    def on_disk(self):
        return {f"file://{path}" for path in self.folder.rglob("*") if path.is_file()}

    def referenced(self):
        table = self.theirs()
        manifests = {m for snapshot in table.snapshots() for m in snapshot.manifests(table.io)}
        return {
            table.metadata_location,
            *(entry.metadata_file for entry in table.metadata.metadata_log),
            *(snapshot.manifest_list for snapshot in table.snapshots()),
            *(manifest.manifest_path for manifest in manifests),
            *(e.data_file.file_path for m in manifests for e in m.fetch_manifest_entry(table.io)),
        }
