"""ClickHouse, as chdb behind an HTTP front, read by plain SQL."""

from unittest import mock

from tests.support import clickhouse
from tests.support.sinks import Harness


def harness(request, tmp_path):
    return harness_of(clickhouse.shared())


def harness_of(server):
    def drop(namespace, name):
        server.execute(f"DROP TABLE {clickhouse.quoted(namespace)}.{clickhouse.quoted(name)}")

    # A busy machine must not look like an outage.
    with mock.patch("lakestream.tables.sinks.clickhouse.server.TIMEOUT", 120):
        yield Harness(
            "CLICKHOUSE",
            {"dsn": server.dsn, "user": server.user},
            server.read,
            drop,
            lambda: server.fault("down"),
            {"password": server.password},
        )
    server.drop_databases()
