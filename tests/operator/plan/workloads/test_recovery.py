"""What a cluster says of a recovery and of its journal."""

import pytest
import yaml

from lakestream.api.overview import NO_JOURNAL, JournalStatus
from lakestream.roles.recovery_state import RecoveryState, Stage
from lakestream_operator.plan.conditions import Condition, Reason, only_counters_differ
from lakestream_operator.plan.workloads.health import journal_details, pods_condition
from lakestream_operator.plan.workloads.recovery import with_recovery_note
from lakestream_operator.resources import Invalid, parse
from tests.support import manifests
from tests.support.bodies import STORES

TOKEN = "1234567e-2"
SKIPPING = f"{TOKEN}-skip-damage"
NEEDED = RecoveryState(TOKEN, Stage.NEEDED, "the database is empty")
DAMAGED = RecoveryState(TOKEN, Stage.DAMAGED, "object journal/7 is missing")
RUNNING = RecoveryState(TOKEN, Stage.RUNNING, "Filling the database: 1 of 9")
FAILED = RecoveryState(TOKEN, Stage.FAILED, "permission denied")
KILLED = {"lastState": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}}


def cluster(recover=None, **spec):
    return parse(manifests.cluster(**STORES, **spec, **({"recover": recover} if recover else {})))


def pod(role, **container):
    status = {"name": role, "image": "i", "ready": False, "state": {"running": {}}} | container
    return {
        "metadata": {"name": f"demo-{role}-0"},
        "spec": {"containers": [{"name": role}]},
        "status": {"containerStatuses": [status]},
    }


def condition(recover, gc_says, **gc):
    """The broker stopped when its database was lost, and now waits."""
    broker = pod("broker", lastState={"terminated": {"exitCode": 1, "message": "lost its tables"}})
    said = {("demo-broker-0", "broker"): str(NEEDED), ("demo-gc-0", "gc"): str(gc_says)}
    return pods_condition(cluster(recover), {}, [broker, pod("gc", **gc)], said)


@pytest.mark.parametrize(
    ("recover", "gc_says", "reason", "words"),
    [
        (None, NEEDED, "RecoveryNeeded", "is empty. This may merely be the wrong database"),
        ("1234567e-1", NEEDED, "RecoveryNeeded", f'"{TOKEN}" (it is "1234567e-1", which does not'),
        (TOKEN, NEEDED, "Recovering", "waits for the GC pod"),
        (TOKEN, "starting", "Recovering", "waits for the GC pod"),
        (TOKEN, RUNNING, "Recovering", "1 of 9; see kubectl logs deployment/demo-gc"),
        (TOKEN, FAILED, "RecoveryFailed", "permission denied"),
        (TOKEN, DAMAGED, "JournalDamaged", f'journal/7 is missing with spec.recover: "{SKIPPING}"'),
        (SKIPPING, DAMAGED, "Recovering", "waits for the GC pod"),
    ],
)
def test_each_stage_has_its_reason(recover, gc_says, reason, words):
    found = condition(recover, gc_says)
    assert found.reason == reason
    assert words in found.message


def test_the_field_can_be_pasted_into_yaml():
    pasted = yaml.safe_load(condition(None, NEEDED).message.partition("set spec.")[2])
    assert parse(manifests.cluster(**pasted)).spec.recover == TOKEN


@pytest.mark.parametrize("value", [True, "yes", "ab12cd34", 12345.67, "ab12cd34-1-skip"])
def test_only_a_token_is_taken(value):
    assert isinstance(cluster(value), Invalid)


def test_what_keeps_gc_from_recovering_is_not_hidden():
    pulling = {"waiting": {"reason": "ImagePullBackOff"}}
    assert condition(TOKEN, "starting", state=pulling).reason == "ImageUnavailable"
    for gc_says in ("starting", RUNNING):
        assert "ran out of memory" in condition(TOKEN, gc_says, **KILLED).message


def test_a_token_that_is_not_spent_is_warned_of():
    ready, journal = Condition(Reason.APPLIED), JournalStatus(next_recovery=TOKEN)
    for harmless in (None, "1234567e-1"):
        assert with_recovery_note(ready, cluster(harmless), journal) == ready
    armed = with_recovery_note(ready, cluster(TOKEN), journal)
    assert armed.warns and armed.message.endswith("remove it")


def test_a_pinned_release_that_ignores_the_field_is_suspected():
    old = pod("gc", state={"terminated": {"exitCode": 1, "message": "the database is empty, but"}})
    for spec, suspected in ({"image": "lakestream:0.1.0"}, True), ({}, False):
        asked = cluster(TOKEN, **spec)
        noted = with_recovery_note(pods_condition(asked, {}, [old], {}), asked, None)
        assert ("ignores spec.recover" in noted.message) == suspected


def test_the_journals_figures_are_counters_and_its_troubles_are_news():
    first = journal_details(JournalStatus(61_000, 1000), {})
    times = {"lastCutTime": "1970-01-01T00:01:01Z", "lastCheckpointTime": "1970-01-01T00:00:01Z"}
    assert first == {"journal": times | {"lagSeconds": 0}}
    assert only_counters_differ(first, journal_details(JournalStatus(99_000, 2000, 1), first))
    for news in (JournalStatus(61_000, 1000, 11, "behind"), NO_JOURNAL, None):
        assert not only_counters_differ(first, journal_details(news, first))
    assert journal_details(None, first) == {"journal": times}
    assert journal_details(None, {}) == {}
