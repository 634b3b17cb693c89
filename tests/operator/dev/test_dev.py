"""`lakestream dev` as a process, with `status` and `show`, the way the README runs them."""

import json
import shlex
import ssl
import urllib.error
import urllib.request

import pytest
from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from lakestream_operator.dev.data_folder import DataFolder
from tests.support.clients import consume, produce
from tests.support.manifests import ROOT, as_yaml, baseline, catalog, cluster, stream, user
from tests.support.orders import assert_replays, assert_table_has, produce_orders
from tests.support.stores import Stores
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(1200)

QUICKSTART = ROOT / "examples/quickstart"


def partitions(client):
    topics = client.list_topics(timeout=60).topics
    return {name: len(topic.partitions) for name, topic in topics.items()}


def test_the_quickstart_takes_orders_to_a_table_and_replays_them_after_a_restart(shell):
    objects = shell.folder / ".lakestream/objects"
    with shell.dev("-f", QUICKSTART, "--interval=1s", "--grace-period=1s"):
        sent = produce_orders(shell.bootstrap, 100_000)
        assert_table_has(f"http://127.0.0.1:{shell.ports['http']}/iceberg", sent)
        until(lambda: not any(path.is_file() for path in objects.glob("wal/**/*")), timeout=120)
        assert any(objects.glob("compacted/**/*.parquet"))

        with shell.started("status", "--watch", "-o", "json") as (watcher, lines):

            def caught_up():
                looks = [json.loads(line) for line in lines().split("\n")[:-1]]
                return [look for look in looks if look["streams"][0]["materialized"] == 100_000]

            status = until(caught_up)[0]
        assert watcher.returncode == 130
        (orders,) = status["streams"]
        assert (orders["appended"], orders["compacted"]) == (100_000, 100_000)
        assert orders["materialization"]["table"] == "lake.lakestream.orders"

    shown = json.loads(shell.output("show", "orders", "--rows=3", "-o", "json"))
    assert list(shown["columns"])[:4] == ["id", "customer", "cents", "__partition"]
    assert len(shown["rows"]) == 3
    for row in shown["rows"]:
        key, value = sent[row["__partition"], row["__offset"]]
        assert (row["__key"], row["id"]) == (key.decode(), json.loads(value)["id"])
    printed = shell.output("status")
    assert "No broker is running" in printed
    assert ["lakestream/orders", *["100,000"] * 3] in [
        line.split()[:4] for line in printed.splitlines()
    ]
    assert "did you mean orders?" in shell.failure("show", "order")

    with shell.dev("-f", QUICKSTART):
        assert_replays(shell.bootstrap, sent)
        assert_table_has(f"http://127.0.0.1:{shell.ports['http']}/iceberg", sent)


def test_dev_needs_no_cluster_and_follows_its_files(shell):
    manifest = shell.folder / "all.yaml"
    manifest.write_text(as_yaml(stream(), baseline()))
    with shell.dev("-f", manifest) as log:
        client = AdminClient({"bootstrap.servers": shell.bootstrap})
        assert partitions(client) == {"orders": 1}
        assert "all.yaml:20: MaterializationPolicy data/tables: spec.catalogRef" in log()
        manifest.write_text(as_yaml(stream(partitions=3), baseline(), catalog()))
        until(lambda: partitions(client) == {"orders": 3})
        until(lambda: "MaterializationPolicy data/tables is ready" in log())
        produce(shell.bootstrap, "undeclared", [b"value"])
        assert partitions(client) == {"orders": 3, "undeclared": 1}
        assert "another lakestream dev is using" in shell.failure("dev")


def test_dev_honours_the_clusters_security(shell):
    access = [{"topic": "orders", "operations": ["Read", "Write"]}]
    access.append({"group": "*", "operations": ["Read"]})
    secure = cluster(security={"tls": {}, "authentication": "SCRAM-SHA-512"})
    manifest, secrets = shell.folder / "all.yaml", shell.folder / ".lakestream/secrets"
    manifest.write_text(as_yaml(secure, stream(), stream("hidden"), user(access=access)))
    with shell.dev("-f", manifest) as log:
        password = (secrets / "users/data.app/password").read_text()
        token = (secrets / "admin/token").read_text()
        tls = {"security.protocol": "SSL", "ssl.ca.location": str(secrets / "tls/ca.crt")}
        login = tls | {
            "security.protocol": "SASL_SSL",
            "sasl.mechanism": "SCRAM-SHA-512",
            "sasl.username": "data.app",
            "sasl.password": password,
        }
        produce(shell.bootstrap, "orders", [b"value"], login)
        assert consume(shell.bootstrap, "orders", 1, login) == [b"value"]
        assert partitions(AdminClient({"bootstrap.servers": shell.bootstrap, **login})) == {
            "orders": 1
        }
        with pytest.raises(KafkaException):
            AdminClient({"bootstrap.servers": shell.bootstrap, **tls}).list_topics(timeout=1)

        url = f"https://127.0.0.1:{shell.ports['http']}/v1/status"
        context = ssl.create_default_context(cafile=secrets / "tls/ca.crt")
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(url, context=context)

        def status():
            request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
            with urllib.request.urlopen(request, context=context) as answer:
                return json.load(answer)

        assert until(lambda: status()["brokers"])[0]["address"] == shell.bootstrap
        assert [group["namespace"] for group in status()["groups"]] == ["data"]
    assert secrets.stat().st_mode & 0o077 == 0
    assert password not in log()
    assert token not in log()


def test_dev_keeps_off_the_stores_of_a_running_cluster(shell):
    stores = "--metadata=sqlite:///lake.db", "--storage=file://objects"
    shell.environment["LAKESTREAM_OWNER"] = "LakestreamCluster data/main"
    with shell.started("gc", *stores, "--metrics-port=0") as (_, log):
        until(lambda: "Running in cluster" in log(), timeout=120)
        del shell.environment["LAKESTREAM_OWNER"]
        refusal = shell.failure("dev", *stores, *shell.port_flags)
    assert "in use by LakestreamCluster data/main" in refusal


async def test_a_lost_database_is_answered_with_the_command_that_rebuilds_it(shell):
    folder = DataFolder(shell.folder / ".lakestream")
    with folder.held():
        async with Stores(folder.metadata_url, folder.storage_url).open():
            pass
    for file in folder.path.glob("metadata.db*"):
        file.unlink()
    said = shell.failure("dev", *shell.port_flags)
    command = shlex.split(said.split("`")[1])
    assert command[:2] == ["lakestream", "recover"]
    assert "The database is empty" in shell.run(*command[1:]).stdout
