"""A Delta table in a folder: written by the sink, changed by delta-rs, and read by DuckDB."""

import os
from pathlib import Path

import deltalake

from lakestream.api.policy import PartitionField, Transform
from lakestream.tables.sink import Layout
from lakestream.tables.sinks.delta.sink import DeltaSink
from tests.support import duck
from tests.support.commits import NAME, ORDERS, days_ago, outside


def by(*columns):
    return tuple(PartitionField(column=c, transform=Transform.IDENTITY) for c in columns)


class DeltaFolder:
    def __init__(self, folder):
        self.folder = folder / "shop/orders"
        self.values = {"warehouse": f"file://{folder}"}
        self.restarted()

    def restarted(self, properties=None):
        self.sink = DeltaSink(outside(self.values, properties))
        return self

    def create(self, schema=ORDERS, **layout):
        return self.sink.create(NAME, schema, Layout(**layout), "claim")

    def load(self, **layout):
        return self.sink.load(NAME, Layout(**layout))

    def arranged(self, **layout):
        table = self.load(**layout)
        table.arrange()
        return table

    def theirs(self):
        return deltalake.DeltaTable(self.folder)

    def query(self, columns="* EXCLUDE (__partition, __offset, __timestamp)"):
        scan = duck.delta_scan(self.folder)
        return duck.rows(duck.shared("delta"), f"SELECT {columns} FROM {scan} ORDER BY __offset")

    def ids(self):
        return [row["id"] for row in self.query()]

    def live(self):
        return {Path(path) for path in self.theirs().file_uris()}

    def on_disk(self):
        return set(self.folder.rglob("part-*.parquet"))

    def entry(self, version):
        return self.folder / "_delta_log" / f"{version:020}.json"

    def age(self, days):
        """Makes every file, and every entry of the log, that old."""
        for path in self.folder.rglob("*"):
            os.utime(path, (days_ago(days).timestamp(),) * 2)
