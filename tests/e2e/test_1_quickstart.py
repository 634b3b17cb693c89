"""From `kind/deploy.sh` to a table. These run first, on the cluster as the script leaves it."""

import urllib.request

from tests.support import duck, manifests
from tests.support.kubernetes import run
from tests.support.live import PATIENCE
from tests.support.members import Aiokafka, Confluent
from tests.support.orders import assert_replays, assert_table_has, order, produce_orders
from tests.support.reader import steps
from tests.support.waiting import until


def test_the_page_leads_to_a_row_in_duckdb(quickstart, reader):
    *_, forward, look = steps("Install")
    (produce_and_consume,) = steps("Produce and consume")
    (print_key,), (sql,) = steps("Query the table"), steps("Query the table", "sql")
    assert "orders" in reader.type(look)

    # A reset connection ends a forward, so each command gets new ones.
    for command in produce_and_consume.splitlines():
        with reader.forwarding(forward):
            printed = reader.type(command)
    assert '"customer": "ada"' in printed

    def rows():
        with reader.forwarding(forward), duck.connect() as db:
            return db.execute(sql.replace("THE KEY", reader.type(print_key).strip())).fetchall()

    found = until(rows, timeout=PATIENCE, ignoring=duck.duckdb.Error, pause=1)
    assert found == [(1, "ada", 42.5, 0)]


def test_orders_reach_the_table_once_and_outlive_the_wal_and_every_pod(quickstart, system):
    json = {"schema": {"type": "JSON"}, "clusterRef": {"name": "demo"}}
    quickstart.apply(manifests.stream("bulk", partitions=6, **json))
    quickstart.ready("stream/bulk")
    status, bulk = quickstart.ready("lsc/demo")["status"], {"table": "lakestream.bulk"}
    bootstrap, s3 = status["bootstrapServers"], quickstart.s3_client()

    def keys(folder):
        return s3.list_objects_v2(Bucket="lake", Prefix=f"demo/{folder}/").get("Contents", [])

    sent = {}
    for ordinal in range(2):
        with quickstart.port_forward(f"pod/demo-broker-{ordinal}", 9094) as broker:
            sent |= produce_orders(broker, 50_000, topic="bulk", first=len(sent))
    assert len(sent) == 100_000
    assert_table_has(status["icebergUrl"], sent, quickstart.s3, timeout=PATIENCE, **bulk)
    until(lambda: not keys("wal"), timeout=PATIENCE, what="the WAL to go", pause=1)
    assert keys("compacted")
    counted = {"appended": 100_000, "compacted": 100_000, "materialized": 100_000}
    quickstart.wait("stream/bulk", lambda b: b["status"]["records"] == counted, "to count")

    before = quickstart.pods()
    system.kubectl("delete", "pods", "--all", "--wait=false")
    quickstart.kubectl("delete", "pods", "--all")
    quickstart.replaced(before)
    assert_replays(bootstrap, sent, topic="bulk", timeout=PATIENCE)
    assert_table_has(status["icebergUrl"], sent, quickstart.s3, timeout=PATIENCE, **bulk)


def test_a_group_works_through_port_forward(quickstart):
    quickstart.apply(manifests.stream("forwarded", partitions=4, clusterRef={"name": "demo"}))
    quickstart.ready("stream/forwarded")
    with (
        quickstart.port_forward("service/demo-kafka", 9094) as bootstrap,
        Confluent(bootstrap, "forwarded", "forwarded") as one,
        Aiokafka(bootstrap, "forwarded", "forwarded") as other,
    ):
        until(lambda: len(one.partitions) == len(other.partitions) == 2, timeout=PATIENCE)
        produce_orders(bootstrap, 1000, topic="forwarded")
        until(lambda: len(one.values) + len(other.values) >= 1000, timeout=PATIENCE)
    assert sorted(one.values + other.values) == sorted(order(n)[1] for n in range(1000))


def test_the_ports_that_kind_publishes_answer_on_the_node(quickstart):
    (node,) = quickstart.get("nodes")["items"]
    address = node["status"]["addresses"][0]["address"]
    ports = ("-f", manifests.ROOT / "kind/host-ports.yaml")
    quickstart.kubectl("apply", *ports)
    try:
        for url in (f"http://{address}:30080/iceberg/v1/config", f"http://{address}:30333/healthz"):
            answer = until(lambda: urllib.request.urlopen(url, timeout=5), ignoring=OSError)  # noqa: B023
            assert answer.status == 200
        listed = run("kcat", "-b", f"{address}:30094", "-L", "-m", 60).stdout
        assert "at localhost:9094" in listed
    finally:
        quickstart.kubectl("delete", *ports)
