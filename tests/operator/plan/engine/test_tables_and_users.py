"""Catalogs, policies, users and the cluster's settings against a real engine."""

import itertools
from pathlib import Path

import pytest

from lakestream import Record, StreamCatalog
from lakestream.api import admin
from lakestream.api.catalog import table_of
from lakestream.api.policy import TableCatalog
from lakestream.api.status import CatalogStatus, MaterializationState, MaterializationStatus
from lakestream.api.streams import SchemaType, StreamSchema
from lakestream.roles.gc import running_gc
from lakestream.roles.settings import GcSettings
from lakestream.storage.gc.retention import waits_for_table
from lakestream_operator.plan.conditions import Health
from lakestream_operator.plan.engine.planner import Planner
from tests.support.lifecycle import HOUR, age
from tests.support.manifests import HOME, baseline, catalog, cluster, policy, stream, user
from tests.support.waiting import eventually

MARTS = {"namespace": "marts", "name": "all"}
TOKEN = {"token": {"secretKeyRef": {"name": "polaris", "key": "token"}}}
REST = {"type": "rest", "uri": "http://127.0.0.1:1"}
READ = [{"topic": "orders", "operations": ["Read"]}]


@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[::3])
async def test_resources_converge_in_any_order(operator, order):
    bodies = [catalog(), baseline(), stream(), policy(tableIdentifier=MARTS)]
    for index in order:
        await operator.apply(bodies[index], refresh=False)
        assert all(v.health is not Health.STALLED for v in operator.plan.conditions.values())
    assert operator.reasons(*bodies) == ["Applied"] * 4
    assert operator.table() == "lake.marts.all"


async def test_a_streams_policy_inherits_the_commit_interval(operator):
    own = policy(framework={"commit": {"batchSize": 5}})
    await operator.apply(
        catalog(), baseline(framework={"commit": {"interval": "5m"}}), stream(), own
    )
    commit = table_of(operator.catalog, operator.catalog.topics["orders"]).policy.framework.commit
    assert (commit.interval, commit.batch_size) == ("5m", 5)


async def test_a_missing_reference_is_named_and_fills_no_wrong_table_meanwhile(operator):
    await operator.apply(catalog(), baseline(), own := policy(catalogRef="other"))
    assert operator.condition(own).message == "spec.streamRef: Stream data/orders does not exist"
    await operator.apply(stream())
    assert "TableCatalog other does not exist" in operator.condition(own).message
    assert operator.table() is None
    await operator.apply(catalog("other"))
    assert (operator.reasons(own), operator.table()) == (["Applied"], "other.data.orders")


async def test_removing_a_policy_or_a_catalog_withdraws_it(operator):
    theirs = TableCatalog("from-the-library", "DELTA")
    await operator.engine.catalog.edit(lambda draft: draft.put_table_catalog(theirs))
    renamed = policy(tableIdentifier={"namespace": HOME, "name": "sales"})
    await operator.apply(catalog(), baseline(), stream(), renamed)
    assert operator.condition(baseline()).details == {"streams": {"total": 1, "running": 0}}
    operator.restart()
    await operator.remove(policy())
    assert operator.table() == "lake.data.orders"
    await operator.remove(baseline())
    assert operator.table() is None
    await operator.remove(catalog())
    assert list(operator.catalog.table_catalogs) == [theirs.name]


async def test_retention_waits_for_a_removed_catalog_until_its_policy_goes_too(operator):
    def waits():
        [only] = operator.catalog.streams.values()
        return waits_for_table(operator.catalog, only)

    await operator.apply(catalog(), baseline(), stream())
    await operator.remove(catalog())
    assert (operator.catalog.table_catalogs, waits()) == ({}, True)
    await operator.remove(baseline())
    assert not waits()


def keeping_rows(milliseconds):
    return {"table": {"retention": {"rowRetentionMs": milliseconds}}}


@pytest.mark.parametrize("of_namespace", [False, True])
@pytest.mark.parametrize(
    ("own", "beneath", "loses_rows"),
    [
        ({"rebuildToken": "2"}, {"rebuildToken": "1"}, True),
        (keeping_rows(9000), keeping_rows(1000), True),
        ({"rebuildToken": "2"}, {}, False),
        (keeping_rows(1000), keeping_rows(9000), False),
    ],
)
async def test_a_missing_policy_never_deletes_rows(
    operator, of_namespace, own, beneath, loses_rows
):
    if of_namespace:
        make, lower = baseline, cluster(defaultMaterialization={"catalogRef": "lake", **beneath})
    else:
        make, lower = policy, baseline(**beneath)

    def effective():
        return operator.catalog.resolve(operator.topic()).policy

    await operator.apply(catalog(), stream(), lower, make(**own))
    before = effective()
    await operator.remove(make())
    operator.restart()
    await operator.apply()
    assert (effective() == before) is loses_rows
    assert operator.reasons(stream()) == ["PolicyKept" if loses_rows else "Applied"]
    await operator.apply(make(**beneath))
    assert (effective() != before, operator.reasons(stream())) == (True, ["Applied"])
    await operator.remove(make())
    assert (operator.reasons(stream()), operator.topic().policy) == (["Applied"], None)
    assert operator.catalog.namespaces[HOME].policy_owner == ("" if of_namespace else "tables")


async def test_a_namespace_that_is_no_longer_watched_keeps_all_until_it_is_withdrawn(operator):
    operator.secrets["shop", "app-lakestream"] = {"password": b"secret"}
    grants = [{"namespace": "bank", "operations": ["Read"]}]
    tenant = [make(namespace="shop") for make in (baseline, policy, user)]
    tenant.append(stream(namespace="shop", grants=grants))
    await operator.apply(catalog(), *tenant)
    version = operator.catalog.version
    operator.planner = Planner(watched=[HOME])
    await operator.remove(*tenant)
    assert operator.catalog.version == version
    await operator.apply(cluster())
    assert (operator.table(), operator.catalog.users, operator.topic().grants) == (None, {}, {})


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
async def test_the_line_break_of_a_secret_made_from_a_file_is_not_part_of_it(operator, ending):
    operator.secrets[HOME, "polaris"] = {"token": b"secret" + ending}
    app = user(passwordSecretRef=TOKEN["token"]["secretKeyRef"])
    await operator.apply(catalog(connection=REST, connectionFrom=TOKEN), app)
    assert operator.catalog.users["data.app"].verifier.accepts(b"secret")
    assert operator.plan.catalog_secrets == {"lake": {"token": "secret"}}


async def test_a_policy_outlasts_its_stream_resource(operator):
    await operator.apply(catalog(), baseline(), stream(), policy(enabled=False))
    await operator.remove(stream())
    assert (operator.table(), operator.reasons(policy())) == (None, ["StreamNotFound"])
    await operator.apply(stream())
    assert (operator.table(), operator.reasons(policy())) == (None, ["Applied"])
    await operator.remove(stream(), policy())
    assert operator.table() is None


async def test_a_policy_applies_while_its_stream_is_suspended(operator):
    await operator.apply(catalog(), stream())
    await operator.apply(stream(suspend=True), own := policy(catalogRef="lake"))
    assert (operator.reasons(own), operator.table()) == (["Applied"], "lake.data.orders")


@pytest.mark.parametrize("make", [baseline, lambda **spec: policy(catalogRef="lake", **spec)])
@pytest.mark.parametrize(
    "edit", [{"evolution": {"narrowType": True}}, {"primaryKey": 7}, {"suspend": True}]
)
async def test_a_refused_or_suspended_policy_keeps_the_last_good_one(operator, make, edit):
    await operator.apply(catalog(), stream(), make(rebuildToken="good"))
    await operator.apply(make(rebuildToken="bad", **edit))
    assert operator.catalog.resolve(operator.topic()).policy.rebuild_token == "good"
    if "evolution" in edit:
        assert operator.condition(make()).message.startswith("spec.evolution.narrowType: ICEBERG")


async def test_the_incumbent_baseline_and_policy_win(operator):
    await operator.apply(catalog(), catalog("other"), stream(), baseline(), policy())
    older = baseline("older", metadata={"creationTimestamp": "0"}, catalogRef="other")
    second = policy("second", of="orders", tableIdentifier=MARTS)
    await operator.apply(older, second)
    assert operator.reasons(older, second) == ["PolicyConflict"] * 2
    assert operator.table() == "lake.data.orders"
    await operator.remove(baseline())
    assert operator.table() == "other.data.orders"
    await operator.remove(policy())
    assert operator.table() == "other.marts.all"


async def test_the_incumbent_keeps_its_table_until_it_lets_go(operator):
    await operator.apply(catalog(), baseline(), stream("older"), stream())
    await operator.apply(policy(tableIdentifier=MARTS))
    await operator.apply(late := policy("older", tableIdentifier=MARTS))
    assert "lake.marts.all is already written by topic orders" in operator.condition(late).message
    assert (operator.table(), operator.table("older")) == ("lake.marts.all", "lake.data.older")
    await operator.apply(policy())
    assert (operator.table(), operator.table("older")) == ("lake.data.orders", "lake.marts.all")


async def test_two_topics_with_one_portable_name_never_share_a_table(operator):
    await operator.engine.catalog.edit(lambda draft: draft.create_topic(HOME, "a.b"))
    await operator.apply(catalog(), baseline())
    await operator.apply(late := stream("a-b"))
    assert (operator.reasons(late), operator.table("a-b")) == (["TableConflict"], None)
    await operator.apply(policy("a-b", tableIdentifier=MARTS))
    assert (operator.reasons(late), operator.table("a-b")) == (["Applied"], "lake.marts.all")


async def test_a_tenant_writes_only_where_the_catalog_lets_it(operator):
    naming = {"tableNamespacePrefix": "marts", "tableNameTemplate": "${stream.logicalName}"}
    wide = baseline(namespace="bank", tableNaming=naming)
    own = policy(namespace="shop", catalogRef="lake", tableIdentifier=MARTS)
    await operator.apply(catalog(), stream(namespace="shop"), stream("loans", "bank"), own, wide)
    assert operator.reasons(own, wide) == ["AccessDenied"] * 2
    assert (operator.table(), operator.table("loans")) == (None, None)
    await operator.apply(catalog(access=[{"namespace": "shop", "tableNamespaces": ["marts"]}]))
    assert operator.reasons(own, wide) == ["Applied", "AccessDenied"]
    assert operator.table() == "lake.marts.all"


async def test_a_tenant_cannot_bring_or_shadow_a_catalog(operator):
    await operator.apply(catalog(), theirs := catalog(namespace="shop", connection=REST))
    assert operator.reasons(theirs) == ["InvalidSpec"]
    assert operator.catalog.table_catalogs["lake"].connection == {}


@pytest.mark.parametrize("suspend", [False, True])
async def test_an_override_lasts_only_while_the_catalog_allows_it(operator, suspend):
    spec = {"catalogRef": "lake", "connectionOverrides": {"warehouse": "mine"}}
    allowing = catalog(connection=REST, allowedOverrides=["warehouse"])
    await operator.apply(allowing, stream(), policy(**spec))
    assert operator.catalog.resolve(operator.topic()).connection["warehouse"] == "mine"
    await operator.apply(catalog(connection=REST), policy(suspend=suspend, **spec))
    assert operator.table() is None
    await operator.apply(policy(**spec))
    assert operator.reasons(policy()) == ["OverrideNotAllowed"]
    await operator.apply(allowing)
    assert operator.table() == "lake.data.orders"


async def test_no_secret_reaches_the_metadata_store_or_a_condition(operator):
    operator.secrets[HOME, "polaris"] = {"token": b"MARKER-1"}
    operator.secrets[HOME, "app-lakestream"] = {"password": b"MARKER-2"}
    inline = {"s3.secret-access-key": "MARKER-3", "uri": "postgresql://me:MARKER-4@db/x"}
    lake = catalog(connection={"type": "sql", **inline}, connectionFrom=TOKEN)
    await operator.apply(lake, user())
    assert operator.plan.catalog_secrets == {"lake": {"token": "MARKER-1", **inline}}
    assert operator.catalog.table_catalogs["lake"].connection == {"type": "sql"}
    assert operator.catalog.users["data.app"].verifier.accepts(b"MARKER-2")
    database = Path(operator.engine.metadata_url.removeprefix("sqlite:///"))
    stored = b"".join(file.read_bytes() for file in database.parent.glob("metadata.db*"))
    assert b"data.app" in stored
    assert b"MARKER" not in stored
    assert "MARKER" not in repr(operator.plan)


async def test_a_catalog_whose_secret_goes_missing_keeps_working(operator):
    lake = catalog(connection=REST, connectionFrom=TOKEN)
    await operator.apply(lake)
    assert operator.condition(lake).message == (
        "spec.connectionFrom.token: Secret data/polaris does not exist"
    )
    operator.secrets[HOME, "polaris"] = {"token": b"t"}
    await operator.apply()
    assert operator.reasons(lake) == ["CheckingCatalog"]
    operator.secrets[HOME, "polaris"] = {}
    await operator.apply()
    assert "has no key token" in operator.condition(lake).message
    assert "lake" in operator.catalog.table_catalogs
    assert operator.plan.catalog_secrets == {"lake": None}


async def test_what_the_compactor_reports_shows_on_the_resources(operator):
    await operator.apply(catalog(connection=REST), stream(), policy(catalogRef="lake"))
    cause = "partition 0, offset 7: not JSON"
    table = MaterializationStatus(MaterializationState.SUSPENDED, "t", 12, 3, 0, 1000, cause)
    operator.client.last = admin.Report(
        operator.client.last.catalog,
        progress={operator.topic().id: admin.Progress(9, 8, 7, table)},
        catalog_statuses={"lake": CatalogStatus(False, "connection refused")},
    )
    await operator.apply(refresh=False)
    assert operator.reasons(catalog(), stream(), policy()) == [
        *("CatalogUnreachable", "Applied", "TableSuspended")
    ]
    details = operator.condition(stream()).details
    assert details["records"] == {"appended": 9, "compacted": 8, "materialized": 7}
    assert details["materialization"] == {
        "state": "SUSPENDED",
        "table": "t",
        "lagSeconds": 12,
        "deadLetters": 3,
        "rescued": 0,
        "filtered": 0,
        "lastCommitTime": "1970-01-01T00:00:01Z",
        "message": cause,
    }


async def test_a_user_is_rotated_narrowed_and_revoked(operator):
    app = user("app.v2", "shop", passwordSecretRef={"name": "mine", "key": "pw"}, access=READ)
    operator.secrets[HOME, "mine"] = {"pw": b"of another namespace"}
    await operator.apply(app)
    assert (operator.reasons(app), operator.catalog.users) == (["SecretNotFound"], {})
    for password in (b"first", b"second"):
        operator.secrets["shop", "mine"] = {"pw": password}
        await operator.apply()
        assert operator.catalog.users["shop.app.v2"].verifier.accepts(password)
    assert operator.catalog.users["shop.app.v2"].rules[0].topic == "orders"
    assert operator.condition(app).details == {
        "username": "shop.app.v2",
        "secretName": "app.v2-lakestream",
    }
    operator.secrets["shop", "mine"] = {"pw": b""}
    await operator.apply(app | {"spec": app["spec"] | {"access": []}})
    kept = operator.catalog.users["shop.app.v2"]
    assert (kept.verifier.accepts(b"second"), kept.rules) == (True, ())
    assert operator.reasons(app) == ["InvalidSecret"]
    await operator.remove(app)
    assert operator.catalog.users == {}


async def test_the_clusters_live_settings_reach_the_engine_unless_it_is_suspended(operator):
    spec = {
        "kafka": {"autoCreateTopics": True, "defaultPartitions": 3},
        "gc": {"paused": True},
        "defaultMaterialization": {"catalogRef": "lake"},
    }
    await operator.apply(cluster(**spec), catalog(), stream())
    await operator.apply(cluster(suspend=True), stream("later"))
    settings = operator.catalog.settings
    assert (settings.namespace, settings.default_partitions) == (HOME, 3)
    assert settings.auto_create_topics
    assert settings.gc_paused
    assert operator.table("later") == "lake.data.later"


async def test_a_user_says_so_when_its_cluster_asks_nobody_to_log_in(operator):
    operator.secrets[HOME, "app-lakestream"] = {"password": b"secret"}
    await operator.apply(user(access=READ))
    assert "has no authentication" in operator.condition(user()).message
    await operator.apply(cluster(security={"authentication": "SCRAM-SHA-512"}))
    assert "authentication" not in operator.condition(user()).message


async def test_a_paused_gc_applies_no_retention_until_it_is_resumed(operator, monkeypatch):
    await operator.apply(cluster(gc={"paused": True}), stream(retention={"time": "1h"}))
    engine, topic = operator.engine, operator.topic()
    log = await StreamCatalog(engine).open_log(topic.full_name)
    await log.append([Record(b"old")])
    await age(engine, log.id, 2 * HOUR)
    refresh, passes = engine.catalog.refresh, []
    monkeypatch.setattr(engine.catalog, "refresh", lambda: passes.append(1) or refresh())

    async def trimmed():
        return await log.get_first_offset() == 1

    async with running_gc(engine, GcSettings(interval=0.01)):
        await eventually(lambda: len(passes) > 5)
        assert not await trimmed()
        await operator.apply(cluster())
        await eventually(trimmed)


@pytest.mark.parametrize(("committed", "reason"), [(1000, "Applied"), (None, "FieldRefused")])
async def test_json_is_partitioned_by_day_without_a_hint_only_if_it_already_works(
    operator, committed, reason
):
    by_day = policy(
        catalogRef="lake", table={"partitionBy": [{"column": "at", "transform": "DAY"}]}
    )
    await operator.apply(catalog(), stream(), by_day)
    await operator.apply(stream(schema={"type": "JSON"}))
    await operator.engine.catalog.edit(
        lambda draft: draft.update_stream(operator.topic(), schema=StreamSchema(SchemaType.JSON))
    )
    table = MaterializationStatus(MaterializationState.RUNNING, "t", last_commit_ms=committed)
    progress = {operator.topic().id: admin.Progress(table=table)}
    operator.client.last = admin.Report(operator.catalog, progress=progress)
    await operator.apply(refresh=False)
    assert operator.reasons(by_day) == [reason]
