"""External tables of a stand-in for Unity Catalog, found through it and read by DuckDB."""

from unittest import mock

from tests.support import duck
from tests.support.sinks import Harness
from tests.support.unity import Unity


def harness(request, tmp_path):
    with Unity(f"file://{tmp_path}/unity").running() as unity:

        def read(namespace, name):
            info = unity.tables.get(f"main.{namespace}.{name}")
            return info and duck.rows(
                duck.shared("delta"), f"FROM {duck.delta_scan(info.storage_location)}"
            )

        def drop(namespace, name):
            del unity.tables[f"main.{namespace}.{name}"]

        def outage():
            return mock.patch.object(unity, "fails", lambda method, kind: True)

        yield Harness("DELTA_UC", unity.connection, read, drop, outage, {"token": unity.token})
