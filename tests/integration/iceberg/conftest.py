import warnings

import polars
import pytest
from pyiceberg.catalog.sql import SqlCatalog

from lakestream.tables.iceberg import IcebergSink
from lakestream.tables.sink import Layout
from tests.support import duck
from tests.support.commits import NAME, ORDERS, Background, outside


class Lake:
    """A SQL catalog in a folder: the sink, and other people's access to the same tables."""

    def __init__(self, folder, db):
        self.folder = folder / "warehouse"
        self.values = {"uri": f"sqlite:///{folder}/lake.db", "warehouse": f"file://{self.folder}"}
        self.sink = IcebergSink(outside(self.values))
        self.catalog = SqlCatalog("lake", **self.values)
        self.db = db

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


@pytest.fixture
def lake(tmp_path):
    lake = Lake(tmp_path, duck.shared())
    yield lake
    lake.sink.close()
    lake.catalog.close()


@pytest.fixture
def background():
    with Background() as running:
        yield running
