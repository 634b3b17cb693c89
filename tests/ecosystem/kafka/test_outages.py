"""Real clients retry whatever they are answered while a store is down."""

import contextlib
import dataclasses
import inspect

import pytest

from lakestream.api.errors import StoreUnavailable
from lakestream.kafka.handlers import apis
from tests.support.brokers import running_cluster
from tests.support.clients import produce
from tests.support.kafka_clients import GO, JAVA, client
from tests.support.logs import STANDARD
from tests.support.proxy import Mode, Proxies
from tests.support.servers import Minio, Postgres
from tests.support.stores import Stores
from tests.support.waiting import DEADLINE, until

CLIENTS = (*JAVA, "librdkafka", *GO)
CONSUMING = {
    *("JoinGroup", "SyncGroup", "Heartbeat"),
    *("OffsetFetch", "ListOffsets", "Fetch", "OffsetCommit"),
}
ADMINISTERING = {
    *("CreateTopics", "CreatePartitions", "DeleteTopics", "IncrementalAlterConfigs"),
    *("ListOffsets", "DescribeProducers", "DeleteRecords", "DescribeLogDirs"),
    *("OffsetCommit", "OffsetFetch", "OffsetDelete"),
    *("ListGroups", "DescribeGroups", "DeleteGroups"),
}


def only_quick(names, *quick):
    return [pytest.param(n, marks=() if n in quick else pytest.mark.long) for n in names]


def has_error(reply):
    if isinstance(reply, dict):
        return bool(reply.get("error_code")) or any(map(has_error, reply.values()))
    return isinstance(reply, list) and any(map(has_error, reply))


def watch(monkeypatch, names, around):
    """Each request of these APIs is served inside `around(name)`, which is told of a failure."""

    def watched(api):
        async def handler(*request):
            with around(api.name) as failed:
                try:
                    outcome = reply = await api.handler(*request)
                except StoreUnavailable:
                    failed()
                    raise
                if inspect.isawaitable(outcome):
                    reply = await outcome
                if has_error(reply):
                    failed()
                return outcome

        return dataclasses.replace(api, handler=handler)

    for api in apis.APIS:
        if api.name in names:
            monkeypatch.setitem(apis.BY_KEY, api.key, watched(api))


@pytest.fixture
def flapping(postgres, postgres_url, embedded_stores, monkeypatch):
    """A broker, and a set of APIs: its database is cut off for each until a request has failed."""
    due, serving = set(), []

    @contextlib.contextmanager
    def cut_off(name):
        if name not in due:
            yield lambda: None
            return
        serving.append(name)
        proxy.set(Mode.CUT)
        try:
            yield lambda: due.discard(name)
        finally:
            serving.remove(name)
            if not serving:
                proxy.set(Mode.HEALTHY)

    with Proxies() as proxies:
        proxy = proxies.to(postgres.port)
        url = postgres_url.replace(f":{postgres.port}/", f":{proxy.port}/")
        stores = Stores(url, embedded_stores.storage)
        watch(monkeypatch, {"InitProducerId", "Produce", *CONSUMING, *ADMINISTERING}, cut_off)
        with running_cluster(stores, count=1, options={"append_timeout": 2}) as cluster:
            yield cluster, due


@pytest.mark.parametrize("name", only_quick(CLIENTS, "java-3.8", "librdkafka"))
def test_each_request_of_a_producer_and_a_consumer_meets_an_outage(flapping, name):
    cluster, due = flapping
    cluster.edit(lambda draft: draft.create_topic("default", "t"))
    due.update(CONSUMING, {"Produce"})
    if name not in ("sarama", "kafka-go"):  # Their producers are not idempotent.
        due.add("InitProducerId")
    with client(name, cluster.bootstrap) as app:
        app.call("produce", "t", "a")
        assert app.call("consume", "g", "t", 1) == ["a"]
        reading = app.begin("consume", "g", "t", 1)
        until(lambda: due <= {"OffsetCommit"} or reading.done())
        app.call("produce", "t", "b")
        assert reading.result(DEADLINE) == ["b"]
        app.call("commit", "g")
    assert not due


@pytest.mark.parametrize("name", only_quick(JAVA, "java"))
def test_each_request_of_an_admin_client_meets_an_outage(flapping, name):
    cluster, due = flapping
    due.update(ADMINISTERING)
    with client(name, cluster.bootstrap) as app:
        app.call("administer", "t", "g")
    assert not due


@pytest.mark.long
@pytest.mark.parametrize("failing", ["postgres", "minio"])
def test_all_clients_go_on_after_a_store_was_stopped(failing, monkeypatch):
    failures = []
    watch(
        monkeypatch,
        {"Fetch"},
        lambda name: contextlib.nullcontext(lambda: failures.append(name)),
    )
    with Postgres() as postgres, Minio() as minio, contextlib.ExitStack() as stack:
        bucket = minio.new_bucket()
        for variable in bucket.environment.items():
            monkeypatch.setenv(*variable)
        stores = Stores(postgres.new_database(), bucket.url)
        # Without a cache, reading needs the object store.
        options = {"append_timeout": 3, "tail_cache_bytes": 1, "replay_cache_bytes": 1}
        config = STANDARD if failing == "minio" else None
        cluster = stack.enter_context(running_cluster(stores, options=options))
        apps = {name: stack.enter_context(client(name, cluster.bootstrap)) for name in CLIENTS}

        def begin(*words):
            return [app.begin(*(w.format(name) for w in words)) for name, app in apps.items()]

        def results(futures):
            return [future.result(3 * DEADLINE) for future in futures]

        for name in CLIENTS:
            for topic in (name, f"out-{name}"):
                cluster.edit(lambda draft, t=topic: draft.create_topic("default", t, 1, config))
            produce(cluster.bootstrap, name, [b"before"])
        results(begin("produce", "out-{}", "before"))
        assert results(begin("consume", "old-{}", "{}", "1")) == [["before"]] * len(apps)
        results(begin("commit", "old-{}"))
        with {"postgres": postgres, "minio": minio}[failing].down():
            failures.clear()
            producing = begin("produce", "out-{}", "during")
            tailing = begin("consume", "old-{}", "{}", "1")
            joining = begin("consume", "new-{}", "{}", "2")
            until(lambda: len(failures) >= 5 * len(apps), timeout=3 * DEADLINE)
            assert not any(each.done() for each in (*producing, *tailing, *joining))
        results(producing)
        for name in CLIENTS:
            produce(cluster.bootstrap, name, [b"after"])
        assert results(tailing) == [["after"]] * len(apps)
        assert results(joining) == [["before", "after"]] * len(apps)
