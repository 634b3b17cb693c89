import re
from datetime import UTC, datetime

from lakestream_operator.plan.conditions import (
    Condition,
    Reason,
    only_counters_differ,
    status_of,
    without_cluster,
)
from lakestream_operator.plan.engine.planner import Planner
from lakestream_operator.resources import parse
from tests.support.manifests import ROOT, cluster, stream

NOON, LATER = (datetime(2026, 1, 1, hour, tzinfo=UTC) for hour in (12, 13))
READY = Condition(Reason.APPLIED, details={"partitions": 1})


def states(status):
    return {c["type"]: (c["status"], c["lastTransitionTime"][11:13]) for c in status["conditions"]}


def test_an_unchanged_condition_gives_an_unchanged_status():
    first = status_of(READY, {"observedGeneration": -1}, 3, NOON)
    assert (first["observedGeneration"], states(first)) == (3, {"Ready": ("True", "12")})
    assert status_of(READY, first, 3, LATER) == first


def test_conditions_follow_kstatus_and_keep_their_transition_times():
    waiting = status_of(Condition(Reason.APPLYING), status_of(READY, {}, 1, NOON), 2, NOON)
    assert states(waiting) == {"Ready": ("False", "12"), "Reconciling": ("True", "12")}
    stalled = status_of(Condition(Reason.INVALID_SPEC), waiting, 2, LATER)
    assert states(stalled) == {"Ready": ("False", "12"), "Stalled": ("True", "13")}
    assert stalled["partitions"] == 1
    assert states(status_of(READY, stalled, 2, LATER)) == {"Ready": ("True", "13")}


def test_an_engine_that_has_not_answered_overturns_no_ready():
    orders = parse(stream())
    plan = Planner().plan(parse(cluster()), [orders], {}, None)
    condition, ready = plan.conditions[orders.key], status_of(READY, {}, 1, NOON)
    assert (plan.changes, status_of(condition, ready, 1, LATER)) == ([], ready)
    missing = status_of(without_cluster(orders), {}, 1, NOON)
    for previous, generation in (ready, 2), (missing, 1), ({}, 1):
        ready = status_of(condition, previous, generation, LATER)["conditions"][0]
        assert (ready["status"], ready["reason"]) == ("False", "ClusterNotReady")


def test_counters_are_told_from_news():
    def status(appended, state):
        table = {"state": state, "lagSeconds": appended}
        return {"records": {"appended": appended}, "materialization": table}

    assert only_counters_differ(status(1, "RUNNING"), status(2, "RUNNING"))
    assert not only_counters_differ(status(1, "RUNNING"), status(1, "SUSPENDED"))
    assert not only_counters_differ(status(1, "RUNNING"), status(1, "RUNNING") | {"partitions": 2})


def test_the_manual_lists_every_reason_with_its_condition():
    table = (
        (ROOT / "docs/guides/operations.md").read_text().partition("| Reason |")[2].split("\n\n")[0]
    )
    rows = [line.split(" | ") for line in table.splitlines()[2:]]
    listed = {name: row[1] for row in rows for name in re.findall(r"`(\w+)`", row[0])}
    assert listed == {reason.value: reason.health.value for reason in Reason}
