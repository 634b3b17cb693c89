"""Delta tables in the cluster's own folder, read by DuckDB."""

import shutil
from unittest import mock

from lakestream.objects import folder_of
from lakestream.tables.sink import SinkUnavailable
from lakestream.tables.sinks.delta.storage import TableStorage
from tests.support import duck
from tests.support.sinks import Harness


def harness(request, tmp_path):
    warehouse = folder_of(request.getfixturevalue("embedded_stores").storage) / "tables/delta"

    def read(namespace, name):
        folder = warehouse / namespace / name
        if not (folder / "_delta_log" / f"{0:020}.json").exists():
            return None
        return duck.rows(duck.shared("delta"), f"FROM {duck.delta_scan(folder)}")

    def drop(namespace, name):
        shutil.rmtree((warehouse / namespace / name).rename(tmp_path / "dropped"))

    def outage():
        return mock.patch.object(
            TableStorage, "open", side_effect=SinkUnavailable("the store is down")
        )

    yield Harness("DELTA", {}, read, drop, outage)
