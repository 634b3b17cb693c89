"""The built-in Iceberg catalog, read by DuckDB."""

import contextlib
from unittest import mock

import sqlalchemy as sa

from lakestream.api.errors import StoreUnavailable
from lakestream.tables.sinks.iceberg import sql as pointers
from tests.support import duck
from tests.support.sinks import Harness


@contextlib.contextmanager
def _database(stores):
    url = stores.metadata.replace("postgresql://", "postgresql+psycopg://")
    options = {"timeout": 60} if url.startswith("sqlite") else {}
    with sa.create_engine(url, poolclass=sa.NullPool, connect_args=options).begin() as connection:
        yield connection


def metadata_location(stores, namespace, name):
    with _database(stores) as connection:
        pointer = pointers.find(connection, namespace, name)
    return pointer and f"{stores.storage}/{pointer.metadata_key}"


def harness(request, tmp_path):
    stores = request.getfixturevalue("embedded_stores")

    def read(namespace, name):
        location = metadata_location(stores, namespace, name)
        return location and duck.rows(duck.shared(), f"FROM {duck.iceberg_scan(location)}")

    def drop(namespace, name):
        with _database(stores) as connection:
            connection.execute(pointers.pointers.delete().filter_by(namespace=namespace, name=name))

    def outage():
        """Only the catalog's own statements fail, since the logs share its database."""
        down = mock.Mock(side_effect=StoreUnavailable("the catalog is down"))
        return mock.patch.multiple(pointers, find=down, create=down, swap=down)

    yield Harness("ICEBERG", {}, read, drop, outage)
