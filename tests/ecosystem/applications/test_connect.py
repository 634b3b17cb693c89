"""A Connect worker in distributed mode, with Debezium as an exactly-once source."""

import json

import psycopg
import pytest

from tests.ecosystem.applications.rig import Application, feeding
from tests.support.connect import LOGICAL, ConnectWorker, debezium_postgres
from tests.support.servers import Postgres

pytestmark = pytest.mark.long
TOPIC = "pg.public.orders"


class Connector(Application):
    def __init__(self, worker, name, config):
        self._worker, self._name = worker, name
        worker.run_connector(name, config)

    def check(self):
        self._worker.is_running(self._name)


def test_each_row_becomes_one_record(brokers):
    brokers.create(TOPIC)
    exactly_once = {"exactly.once.source.support": "enabled"}
    with (
        Postgres(settings=LOGICAL) as source,
        psycopg.connect(source.url("postgres"), autocommit=True) as database,
        ConnectWorker(brokers.bootstrap, settings=exactly_once) as worker,
    ):

        def insert(number):
            database.execute("INSERT INTO orders VALUES (%s)", [number])
            return number

        def delivered():
            return [json.loads(value)["payload"]["after"]["id"] for _, value in brokers.read(TOPIC)]

        database.execute("CREATE TABLE orders (id integer PRIMARY KEY)")
        config = debezium_postgres(source) | {"exactly.once.support": "required"}
        connector = Connector(worker, "shop", config)
        with feeding(insert) as rows:
            brokers.kill_each(connector, TOPIC, in_transaction=True)
        connector.wait_for(lambda: rows[-1] in delivered(), "the last row")
        assert sorted(delivered()) == rows
