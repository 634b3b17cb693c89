"""`lakestream status`, `show` and `dead-letters` with nothing but a kubeconfig."""

import json
import sys

from tests.support import manifests
from tests.support.kubernetes import run
from tests.support.live import PATIENCE
from tests.support.orders import produce_orders
from tests.support.waiting import until

DEMO = {"clusterRef": {"name": "demo"}}


def lakestream(space, *arguments, **options):
    where = ("--context", space.context, "-n", space.name)
    return run(sys.executable, "-m", "lakestream_operator", *arguments, *where, **options)


def status(space):
    return json.loads(lakestream(space, "status", "-o", "json").stdout)


def test_status_and_show_follow_records_into_their_table(quickstart):
    quickstart.apply(manifests.stream("shown", schema={"type": "JSON"}, **DEMO))
    quickstart.ready("stream/shown")
    produce_orders(quickstart.bootstrap, 50, topic="shown")

    def in_the_table():
        return [s["materialized"] for s in status(quickstart)["streams"] if s["name"] == "shown"]

    until(lambda: in_the_table() == [50], timeout=PATIENCE, pause=1)
    shown = json.loads(lakestream(quickstart, "show", "shown", "--rows=2", "-o", "json").stdout)
    assert shown["table"] == "lake.lakestream.shown"
    assert sorted(row["id"] for row in shown["rows"]) == [48, 49]
    missing = lakestream(quickstart, "show", "shwon", check=False)
    assert missing.returncode == 1
    assert missing.stderr == "lakestream: there is no stream shwon; did you mean shown?\n"
    listed = lakestream(quickstart, "dead-letters", "list", "shown", "-o", "json").stdout
    assert json.loads(listed)["table"] == "lake.lakestream.shown_dlt"
    assert "redrive done" in lakestream(quickstart, "dead-letters", "redrive", "shown", "-y").stdout


def test_they_reach_an_embedded_cluster_that_serves_tls(new_namespace):
    space = new_namespace("commands")
    space.apply(manifests.cluster(security={"tls": {}}), manifests.stream(**DEMO))
    space.ready("stream/orders")
    assert [stream["name"] for stream in status(space)["streams"]] == ["orders"]
    assert "orders has no table" in lakestream(space, "show", "orders", check=False).stderr
