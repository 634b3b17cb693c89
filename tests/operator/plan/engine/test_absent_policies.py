"""A policy that is pruned, renamed or late neither exposes a topic nor costs its table a record."""

import itertools

import pytest
from msgspec.structs import replace
from prometheus_client import REGISTRY

from lakestream.api.catalog import table_of
from lakestream.api.policy import MaterializationPolicy as Policy
from lakestream.api.safeguards import HOLD_MS
from lakestream.roles.admin import status_reader_of
from lakestream.roles.compactor import maintenance_of
from lakestream.roles.gc import apply_retention
from lakestream_operator.plan.engine.policies import OPERATOR
from tests.support.lake import record
from tests.support.lifecycle import HOUR
from tests.support.logs import read_all
from tests.support.manifests import HOME, baseline, catalog, cluster, policy, stream

JSON = {"schema": {"type": "JSON"}}
SHORT_LIVED = stream(config={"retention.ms": 0}, **JSON)
DEFAULT = cluster(allowedNamespaces=["shop"], defaultMaterialization={"catalogRef": "lake"})
MARTS = {"namespace": HOME, "name": "mart"}
OPT_OUTS = {
    "disabled": [baseline(), policy(enabled=False)],
    "catalog NONE": [baseline(), policy(catalogRef="nowhere"), catalog("nowhere", type="NONE")],
    "excluded": [baseline(topics={"exclude": ["ord*"]})],
    "not included": [baseline(topics={"include": ["payments"]})],
    "baseline NONE": [baseline(catalogRef="nowhere"), catalog("nowhere", type="NONE")],
}


@pytest.mark.parametrize("opt_out", OPT_OUTS.values(), ids=OPT_OUTS)
async def test_an_opt_out_outlasts_its_resources_in_any_order(operator, opt_out):
    await operator.apply(DEFAULT, catalog())
    for order in itertools.permutations([stream(), *opt_out]):
        await operator.apply(*order)
        for body in order:
            assert table_of(operator.catalog, operator.topic()) is None
            await operator.remove(body)
        operator.restart()
        await operator.apply(stream())
        assert table_of(operator.catalog, operator.topic()) is None
        assert operator.reasons(stream()) == ["OptOutKept"]
    await operator.apply(policy("wanted", of="orders", catalogRef="lake"))
    assert (operator.table(), operator.reasons(stream())) == ("lake.data.orders", ["Applied"])


async def test_a_pruned_opt_out_copies_no_record(operator, lake):
    await operator.apply(baseline(), stream(**JSON), stream("other", **JSON), policy(enabled=False))
    await lake.produce({"id": 1}, topic="other")
    await lake.deliver({"card": "4111"})
    await operator.remove(stream(), policy())
    await lake.deliver({"card": "5500"})
    assert (await lake.rows(), await lake.column("id", table="other")) == (None, [1])


@pytest.mark.parametrize(
    ("spec", "table"), [({"enabled": False}, None), ({"tableIdentifier": MARTS}, "lake.data.mart")]
)
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
async def test_renaming_a_stream_and_its_reference_changes_nothing(operator, spec, table, order):
    renamed, follower = stream("sales", topicName="orders"), policy(of="sales", **spec)
    await operator.apply(catalog(), baseline(), stream(), policy(**spec))
    steps = [(operator.apply, renamed), (operator.apply, follower), (operator.remove, stream())]
    for step, body in (steps[number] for number in order):
        await step(body)
        assert (operator.table(), operator.topic().holds) == (table, ())
    assert operator.reasons(renamed, follower) == ["Applied"] * 2


async def test_a_policy_that_moves_to_another_topic_leaves_the_first(operator):
    await operator.apply(catalog(), stream(), stream("sales"), policy(catalogRef="lake"))
    await operator.apply(policy(of="sales", catalogRef="lake"))
    assert (operator.table(), operator.table("sales")) == (None, "lake.data.sales")


async def test_a_refused_policy_is_no_opt_out(operator):
    await operator.apply(catalog(), baseline(), stream(), policy(catalogRef="mistyped"))
    assert operator.table() is None
    await operator.remove(policy())
    assert (operator.table(), operator.reasons(stream())) == ("lake.data.orders", ["Applied"])


@pytest.mark.parametrize(
    "spec",
    [
        {"catalogRef": "vault"},
        {"tableIdentifier": {"namespace": "restricted", "name": "cards"}},
        {"connectionOverrides": {"warehouse": "restricted"}},
    ],
)
async def test_a_pruned_policy_does_not_send_its_topic_to_other_readers(operator, wait, spec):
    own, lake = policy(**{"catalogRef": "lake"} | spec), catalog(allowedOverrides=["warehouse"])
    await operator.apply(lake, catalog("vault"), baseline(), stream(), own)
    before = table_of(operator.catalog, operator.topic())
    await operator.remove(own)
    assert table_of(operator.catalog, operator.topic()) == before
    assert operator.reasons(stream()) == ["PolicyKept"]

    await operator.remove(baseline())
    await operator.apply(baseline())
    assert (operator.table(), operator.reasons(stream())) == (None, ["TableHeld"])
    wait(HOLD_MS)
    await apply_retention(operator.engine)
    await operator.apply()
    assert (operator.table(), operator.reasons(stream())) == (None, ["OptOutKept"])
    await operator.apply(policy())
    assert (operator.table(), operator.reasons(stream())) == ("lake.data.orders", ["Applied"])


async def test_a_pruned_start_position_does_not_copy_what_it_passed_over(operator, lake):
    await operator.apply(stream(**JSON))
    await lake.deliver({"id": 0})
    await operator.apply(baseline(), policy(framework={"startPosition": "LATEST"}))
    await lake.deliver()
    await operator.remove(policy())
    await lake.deliver({"id": 1})
    await operator.apply()
    assert (await lake.column("id"), operator.reasons(stream())) == ([1], ["Applied"])


async def test_a_baselines_opt_out_outlasts_a_late_default_and_a_turned_away_namespace(operator):
    choosy = baseline(namespace="shop", topics={"exclude": ["orders"]}, framework={"paused": True})
    await operator.apply(catalog(), choosy, stream(namespace="shop"), stream("sales", "shop"))
    await operator.remove(choosy)
    for platform in (DEFAULT, cluster(defaultMaterialization={"catalogRef": "lake"}), DEFAULT):
        await operator.apply(platform)
        assert operator.table() is None
    assert table_of(operator.catalog, operator.topic("sales")).policy.framework is None
    await operator.apply(baseline(namespace="shop"))
    assert operator.table() == "lake.shop.orders"


@pytest.mark.parametrize(
    "commit",
    [
        [stream(), policy(catalogRef="late")],
        [stream(config={"retension.ms": 1}), policy(enabled=False)],
        [stream(partitions="many"), policy(enabled=False)],
    ],
)
async def test_a_slip_beside_a_new_baseline_does_not_expose_an_existing_topic(operator, commit):
    await operator.engine.catalog.edit(lambda draft: draft.create_topic(HOME, "orders"))
    await operator.apply(catalog(), baseline(), *commit)
    assert operator.table() is None


async def test_what_the_operator_itself_switched_off_is_no_opt_out(operator):
    await operator.apply(catalog(), baseline(), stream())
    topic = operator.topic()
    stopped = {"policy": Policy(enabled=False), "owner": replace(topic.owner, policy=OPERATOR)}
    await operator.engine.catalog.edit(lambda draft: draft.update_stream(topic, **stopped))
    await operator.apply()
    assert (operator.table(), operator.reasons(stream())) == ("lake.data.orders", ["Applied"])


async def test_an_edit_of_the_baseline_moves_a_stream_that_inherits_from_it(operator):
    await operator.apply(catalog(), catalog("other"), baseline(), stream(), policy())
    await operator.apply(baseline(catalogRef="other"))
    assert (operator.table(), operator.reasons(stream())) == ("other.data.orders", ["Applied"])


async def pause_behind(operator, lake, make, framework=None, **spec):
    """The table has the first record and lacks the second."""
    framework = framework or {}
    await operator.apply(SHORT_LIVED, make(catalogRef="lake", framework=framework, **spec))
    await lake.deliver()
    await lake.deliver({"id": 0})
    paused = make(catalogRef="lake", framework={**framework, "paused": True}, **spec)
    await operator.apply(paused)
    await lake.deliver({"id": 1})
    return paused


async def start_after_retention(lake):
    await lake.deliver()
    await apply_retention(lake.engine)
    return (await lake.bounds()).start


@pytest.mark.parametrize("start", ["EARLIEST", "LATEST"])
@pytest.mark.parametrize("platform", [cluster(), DEFAULT], ids=["alone", "with a default"])
@pytest.mark.parametrize("make", [policy, baseline])
async def test_a_paused_table_lacks_nothing_after_etcd_is_lost(
    operator, lake, make, platform, start
):
    name = {"tableIdentifier": MARTS} if make is policy else {}
    name = name or {"tableNaming": {"tableNameTemplate": "mart"}}
    await operator.apply(platform)
    paused = await pause_behind(operator, lake, make, {"startPosition": start}, **name)

    await operator.remove(SHORT_LIVED, paused, catalog())
    operator.restart()
    for arrival in (catalog(), SHORT_LIVED):
        await operator.apply(arrival)
        assert await start_after_retention(lake) == 1
    retrying = {"catalogRef": "lake", "framework": {"commit": {"maxRetries": 9}}}
    await operator.apply(cluster(defaultMaterialization=retrying))
    assert await start_after_retention(lake) == 1
    await operator.apply(paused)
    await apply_retention(lake.engine)  # Before any compactor has seen the policy again.
    assert await start_after_retention(lake) == 1

    await operator.apply(make(catalogRef="lake", framework={"startPosition": start}, **name))
    assert await start_after_retention(lake) == 2
    assert await lake.column("id", table="mart") == [0, 1]
    await operator.apply()
    assert operator.reasons(SHORT_LIVED) == ["Applied"]


async def test_a_hold_is_announced_and_ends_after_seven_days(operator, lake, wait):
    await operator.remove(await pause_behind(operator, lake, policy))
    wait(HOLD_MS - HOUR)
    assert await start_after_retention(lake) == 1
    assert REGISTRY.get_sample_value("lakestream_held_tables") == 1
    condition = operator.condition(SHORT_LIVED)
    assert (condition.reason, "table lake.data.orders" in condition.message) == ("TableHeld", True)
    [summary] = (await status_reader_of(lake.engine).overview()).streams
    assert [notice.message for notice in summary.notices] == [condition.message]

    wait(HOUR)
    assert await start_after_retention(lake) == 2
    assert REGISTRY.get_sample_value("lakestream_held_tables") == 0
    await operator.apply()
    assert operator.reasons(SHORT_LIVED) == ["Applied"]


@pytest.mark.parametrize(
    ("make", "successor"),
    [
        (policy, policy(enabled=False)),
        (policy, policy(catalogRef="lake", tableIdentifier=MARTS)),
        (policy, baseline()),
        (baseline, policy(enabled=False)),
        (baseline, baseline(topics={"exclude": ["orders"]})),
        (baseline, baseline(tableNaming={"tableNameTemplate": "mart"})),
    ],
)
@pytest.mark.parametrize("absent_first", [False, True])
async def test_another_policy_ends_a_hold(operator, lake, make, successor, absent_first):
    paused = await pause_behind(operator, lake, make)
    if absent_first or successor["metadata"] != paused["metadata"]:
        await operator.remove(paused)
    await operator.apply(successor)
    assert await start_after_retention(lake) == 2
    assert operator.topic().holds == ()


@pytest.mark.parametrize(
    "slip",
    [
        baseline(topics={"include": ["ordres"]}),
        policy(connectionOverrides={"uri": "elsewhere"}, catalogRef="mistyped"),
    ],
)
async def test_a_mistyped_policy_keeps_what_the_table_lacks(operator, lake, slip):
    await pause_behind(operator, lake, baseline)
    await operator.apply(slip)
    assert await start_after_retention(lake) == 1


async def test_a_namespace_that_is_turned_away_keeps_what_its_tables_lack(operator, lake):
    theirs = stream(namespace="shop", config={"retention.ms": 0})
    await operator.apply(theirs, baseline(namespace="shop", framework={"paused": True}))
    await lake.deliver(b"waits")
    await operator.apply(cluster())
    assert (operator.table(), await start_after_retention(lake)) == (None, 0)


async def test_key_compaction_waits_for_a_held_table(operator, lake):
    config = {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": 0}
    await operator.apply(stream(config=config), baseline(framework={"paused": True}))
    await lake.deliver(record(b"old", b"k"), record(b"new", b"k"))
    await operator.remove(baseline())
    await maintenance_of(lake.engine).run()
    log_id = operator.topic().log_ids[0]
    assert await read_all(lake.engine, log_id) == [(0, b"old"), (1, b"new")]
    await operator.apply(policy(enabled=False))
    await maintenance_of(lake.engine).run()
    assert await read_all(lake.engine, log_id) == [(1, b"new")]


async def test_a_baseline_says_when_its_rebuild_is_refused(operator, lake):
    await operator.apply(SHORT_LIVED, baseline())
    await lake.produce({"id": 1})
    await start_after_retention(lake)
    await operator.apply(baseline(rebuildToken="1"))
    await lake.deliver()
    await operator.apply()
    condition = operator.condition(baseline())
    assert (condition.reason, await lake.column("id")) == ("TableSuspended", [1])
    assert "offsets 0 to 0 of partition 0" in condition.message
