"""What the three roles export, as processes that have taken records to a table."""

import contextlib
import importlib

import pytest
from prometheus_client import REGISTRY
from prometheus_client.metrics import MetricWrapperBase

from lakestream.api.errors import MissingObject
from lakestream.api.policy import CatalogType, MaterializationPolicy, TableCatalog
from lakestream.api.streams import SchemaType, StreamSchema
from lakestream.kafka.wire.errors import Code
from lakestream.roles.compactor import compaction_of
from tests.support import monitoring
from tests.support.logs import STANDARD, append, keys_in, new_logs, read_all
from tests.support.manifests import ROOT
from tests.support.monitoring import Metric, documented
from tests.support.orders import assert_replays, produce_orders
from tests.support.roles import RoleProcess
from tests.support.waiting import free_port, until

HEADINGS = {"broker": "Broker", "compactor": "Compactor", "gc": "GC"}


def test_the_manual_lists_every_metric_with_its_type_and_labels():
    declared = {}
    for folder in (ROOT / "engine", ROOT / "operator"):
        for file in folder.rglob("*.py"):
            if "prometheus_client" in file.read_text():
                name = ".".join(file.relative_to(folder).with_suffix("").parts)
                for value in vars(importlib.import_module(name)).values():
                    if isinstance(value, MetricWrapperBase):
                        (family,) = value.describe()
                        suffix = "_total" if family.type == "counter" else ""
                        labels = frozenset(value._labelnames)
                        declared[family.name + suffix] = Metric(family.type, labels)
    assert declared == documented()
    for name, metric in declared.items():
        assert (metric.type == "histogram") == name.endswith("_duration_seconds")


def declare_orders(draft):
    draft.put_table_catalog(TableCatalog("lake", CatalogType.ICEBERG))
    policy, schema = MaterializationPolicy(catalog_ref="lake"), StreamSchema(SchemaType.JSON)
    return draft.create_topic("shop", "orders", 1, STANDARD, schema=schema, policy=policy)


@pytest.fixture
async def stores_with_a_bad_record(embedded_stores):
    async with embedded_stores.open() as engine:
        (log_id,) = (await engine.catalog.edit(declare_orders)).log_ids
        await append(engine, log_id, b"not JSON")
    return embedded_stores


def test_each_role_exports_what_the_manual_and_the_queries_name(stores_with_a_bad_record):
    # No record names a schema, so nothing calls this registry.
    registry = {"SCHEMA_REGISTRY_URL": f"http://127.0.0.1:{free_port()}"}
    with contextlib.ExitStack() as stack:
        roles = {
            role: stack.enter_context(
                RoleProcess(role, stores_with_a_bad_record, INTERVAL="1s", **variables)
            )
            for role, variables in {"broker": {}, "compactor": registry, "gc": {}}.items()
        }
        broker, compactor, gc = roles.values()
        sent = {(0, 0): (None, b"not JSON")} | produce_orders(broker.address, 10)

        def replays_from_a_cache():
            assert_replays(broker.address, sent)
            return broker.metric("lakestream_cache_lookups_total", outcome="hit")

        until(replays_from_a_cache)
        until(lambda: compactor.metric("lakestream_table_records_total", outcome="dead_letter"))
        until(lambda: compactor.metric("lakestream_table_streams", state="RUNNING"))
        until(lambda: gc.metric("lakestream_gc_last_pass_timestamp_seconds"))
        pages = {role: process.get("/metrics") for role, process in roles.items()}

    for role, page in pages.items():
        types = monitoring.types_on(page)
        for name, metric in documented("Every role", HEADINGS[role]).items():
            assert types.get(name) == metric.type, (role, name)
        assert types.keys() <= documented().keys()
        assert "process_cpu_seconds_total" in page and "process_resident_memory_bytes" in page
    # These take a fault to appear.
    faults = {"KAFKA_STORAGE_ERROR", "REQUEST_TIMED_OUT", "UNKNOWN_SERVER_ERROR"}
    assert faults <= Code.__members__.keys()
    metrics = documented("Every role", *HEADINGS.values())
    absent = set.intersection(*(monitoring.values_not_on(page, metrics) for page in pages.values()))
    assert absent <= faults | {"missed", "failed", "loaded"}
    for page in pages.values():
        monitoring.promtool("check", "metrics", input=page)


async def test_the_compaction_lag_grows_while_no_pass_runs(embedded_engine):
    def lag():
        return REGISTRY.get_sample_value("lakestream_compaction_lag_seconds")

    compaction = compaction_of(embedded_engine)
    (log_id,) = await new_logs(embedded_engine)
    await append(embedded_engine, log_id, b"waits")
    await compaction.run(older_than=3600)
    before = lag()
    until(lambda: lag() > before)
    await compaction.run()
    await compaction.run()
    assert lag() == 0


async def test_a_fetch_of_a_lost_object_is_counted(stores_with_a_bad_record):
    before = REGISTRY.get_sample_value("lakestream_damaged_reads_total")
    async with stores_with_a_bad_record.open() as engine:
        await engine.objects.delete(await keys_in(engine, "wal"))
        with pytest.raises(MissingObject):
            await read_all(engine, engine.catalog.current.topics["orders"].log_ids[0])
    assert REGISTRY.get_sample_value("lakestream_damaged_reads_total") == before + 1
