"""StreamMirrors against a real engine's catalog, and the status that its reports become."""

import dataclasses
import json
from datetime import UTC, datetime

import msgspec
import pytest
from msgspec.structs import replace

from lakestream.api import admin
from lakestream.api.mirrors import Mirror, MirrorStatus, Selection, Source, TopicStatus
from lakestream.api.streams import Origin
from lakestream_operator.plan.conditions import only_counters_differ, status_of
from lakestream_operator.plan.dry_run import dry_run
from lakestream_operator.plan.engine.mirror_status import mirror_condition
from lakestream_operator.plan.workloads import certificates
from lakestream_operator.resources import parse
from lakestream_operator.resources.mirror import MirrorStatus as StatusModel
from tests.support.bodies import STORES
from tests.support.manifests import HOME, cluster, mirror, stream

NOW = datetime.now(UTC)
SASL = {"sasl": {"mechanism": "SCRAM-SHA-512", "credentialsSecretRef": {"name": "login"}}}
LOGIN = {"username": b"reader", "password": b"marker-password\n"}


async def test_the_engine_gets_the_names_of_secrets_and_the_pods_their_values(operator):
    authority = certificates.authority({}, "source", NOW)
    issued = certificates.server_certificate({}, authority, ["client"], NOW)
    operator.secrets[HOME, "login"] = {"password": LOGIN["password"]}
    operator.secrets[HOME, "registry"] = {"username": b"r", "password": b"marker-registry"}
    operator.secrets[HOME, "ca"] = {"ca.pem": issued["ca.crt"]}
    operator.secrets[HOME, "strimzi"] = {
        "user.crt": issued["tls.crt"],
        "user.key": issued["tls.key"],
    }
    source = {
        "tls": True,
        "caSecretRef": {"name": "ca", "key": "ca.pem"},
        "clientCertificateSecretRef": {"name": "strimzi"},
        "sasl": SASL["sasl"] | {"username": "reader"},
        "schemaRegistry": {
            "url": "http://127.0.0.1:1",
            "credentialsSecretRef": {"name": "registry"},
        },
    }
    spec = {"topics": {"exclude": ["tmp-*"]}, "groups": {"include": []}, "promote": ["a"]}
    await operator.apply(mirror(source=source, targetNamespace="shop", **spec))
    values = {
        **{key: issued[key].decode().rstrip() for key in ("ca.crt", "tls.crt", "tls.key")},
        "username": "reader",
        "password": "marker-password",
        "registry.username": "r",
        "registry.password": "marker-registry",
    }
    assert operator.plan.mirror_secrets == {"old": values}
    assert operator.catalog.mirrors["old"] == Mirror(
        "old",
        Source("127.0.0.1:1", True, "SCRAM-SHA-512", "http://127.0.0.1:1", tuple(sorted(values))),
        "shop",
        Selection(exclude=("tmp-*",)),
        Selection(include=()),
        ("a",),
    )
    assert b"marker" not in msgspec.json.encode(operator.catalog.mirrors)
    assert "marker" not in repr(operator.plan)


@pytest.fixture
async def mirrored(operator):
    """The topic `orders`, as a mirror's process leaves it."""
    operator.secrets[HOME, "login"] = LOGIN
    await operator.apply(mirror(source=SASL))
    config = {"retention.ms": "-1"}
    await operator.engine.catalog.edit(
        lambda draft: draft.create_topic(HOME, "orders", 3, config, origin=Origin("old"))
    )
    return operator.topic()


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (mirror(suspend=True), None),
        (mirror(replicas="two"), "InvalidSpec"),
        (mirror(source={"bootstrapServers": "me:marker@kafka"}), "InvalidSpec"),
        (mirror(topics={"include": ["a*"]}, promote=["orders"]), "InvalidSpec"),
        (mirror(targetNamespace="other"), "NamespaceNotAllowed"),
        (mirror(source={"tls": True, "caSecretRef": {"name": "x", "key": "x"}}), "SecretNotFound"),
        (
            mirror(source={"tls": True, "caSecretRef": {"name": "login", "key": "password"}}),
            "InvalidCertificate",
        ),
    ],
)
async def test_a_faulty_edit_never_opens_a_topic_to_writes(operator, mirrored, edit, reason):
    before = operator.catalog.mirrors["old"]
    await operator.apply(edit)
    if reason:
        assert operator.reasons(edit) == [reason]
        assert "marker" not in operator.condition(edit).message
    assert operator.catalog.mirrors == {"old": before}
    assert operator.plan.mirror_secrets == {"old": None}
    assert operator.topic().is_mirroring


async def test_a_tenants_mirror_is_refused_and_leaves_its_namesake_alone(operator, mirrored):
    before = operator.catalog.mirrors["old"]
    await operator.apply(*(theirs := [mirror(name, "shop") for name in ("old", "new")]))
    assert operator.reasons(*theirs) == ["InvalidSpec"] * 2
    assert operator.catalog.mirrors == {"old": before}
    assert list(operator.plan.mirror_secrets) == ["old"]
    await operator.remove(mirror())
    assert not operator.catalog.mirrors


async def test_a_stream_adopts_a_mirrored_topic_which_outlives_the_mirror(operator, mirrored):
    await operator.apply(
        orders := stream(schema={"type": "JSON"}), thief := stream(namespace="shop")
    )
    assert operator.reasons(orders, thief) == ["Applied", "TopicConflict"]
    assert operator.condition(orders).details["mirror"] == "old"
    assert "no writes until StreamMirror old" in operator.condition(orders).message
    assert operator.topic().is_mirroring

    await operator.remove(mirror())
    kept = operator.topic()
    assert (kept.id, kept.log_ids, kept.config) == (mirrored.id, mirrored.log_ids, mirrored.config)
    assert not kept.is_mirroring
    assert "mirror" not in operator.condition(orders).details


def test_validate_knows_what_an_embedded_cluster_cannot_run():
    def problems(*bodies):
        return [c.problems[0].field for c in dry_run(map(parse, bodies)).problems.values()]

    scaled = mirror(source=SASL, replicas=3, promote=["orders"])
    assert problems(scaled) == problems(cluster(**STORES), scaled) == []
    assert problems(cluster(), scaled) == ["spec.replicas"]
    assert problems(cluster(), mirror(pod={"priorityClassName": "low"})) == ["spec.pod"]


HEALTHY = MirrorStatus(running=True, reachable=True, source_cluster_id="source")


def condition(*topics, promote=(), **status):
    declared = Mirror("old", Source("127.0.0.1:1"), HOME, promote=promote)
    return mirror_condition(declared, replace(HEALTHY, topics=topics, **status))


@pytest.mark.parametrize(
    ("shown", "reason", "words"),
    [
        (condition(TopicStatus("a", "Mirroring")), "Mirroring", "being copied"),
        (condition(), "Mirroring", "No topic of the source matches"),
        (
            condition(reachable=False, message="wrong password"),
            "SourceUnreachable",
            "wrong password",
        ),
        (condition(TopicStatus("a", "Conflict", message="taken")), "TopicConflict", "a: taken"),
        (
            condition(TopicStatus("a", "Failed", message="truncated")),
            "MirrorFailing",
            "a: truncated",
        ),
        (condition(schemas_message="id 7 differs"), "MirrorFailing", "id 7 differs"),
        (condition(TopicStatus("a", "Promoting", message="it grows")), "Promoting", "a: it grows"),
        (condition(TopicStatus("a", "Mirroring"), promote=("*",)), "Promoting", "yet to take up"),
        (condition(TopicStatus("a", "Mirroring"), promote=("b",)), "Promoting", "b matches no"),
        (condition(TopicStatus("a", "Promoted"), promote=("a",)), "Promoted", "takes writes"),
        (
            condition(TopicStatus("a", "Promoted", grown_after_promotion=7)),
            "SourceGrew",
            "7 offsets",
        ),
        (condition(TopicStatus("a", "Mirroring", missed=9)), "RecordsMissed", "9 offsets"),
    ],
)
def test_the_condition_names_the_cause(shown, reason, words):
    assert shown.reason == reason
    assert words in shown.message


def test_thousands_of_topics_give_a_small_status_with_the_problems_first():
    def status(lag, failed=2):
        plain = [TopicStatus(f"{n:0249}", "Mirroring", lag=lag(n)) for n in range(5000)]
        broken = [TopicStatus(f"{n:x<249}", "Failed", message="x" * 5000) for n in range(failed)]
        waiting = TopicStatus("waits", "Promoting", message="it grows")
        return status_of(condition(*plain, waiting, *broken), {}, 1, NOW)

    shown = StatusModel.model_validate(first := status(lambda n: n))
    assert [topic.state for topic in shown.topics[:3]] == ["Failed", "Failed", "Promoting"]
    assert [topic.lag for topic in shown.topics[3:]] == list(range(4999, 4902, -1))
    assert (shown.topic_counts.total, shown.lag) == (5003, sum(range(5000)))
    assert "Topic waits: it grows" in shown.conditions[0].message
    assert only_counters_differ(first, status(lambda n: 5000 - n))
    assert not only_counters_differ(first, worst := status(lambda n: n, failed=5000))
    assert len(json.dumps(worst)) < 100_000


async def test_a_slip_in_include_lets_no_topic_go_but_exclude_does(operator, mirrored):
    await operator.apply(slip := mirror(source=SASL, topics={"include": ["oders*"]}))
    assert operator.topic().is_mirroring
    assert operator.reasons(slip) == ["InvalidSpec"]
    assert "spec.topics.include: no longer matches orders" in operator.condition(slip).message

    await operator.apply(mirror(source=SASL, topics={"include": ["a*"], "exclude": ["orders"]}))
    assert not operator.topic().is_mirroring
    await operator.apply(narrow := mirror(source=SASL, topics={"include": ["a*"]}))
    assert operator.reasons(narrow) == ["MirrorNotRunning"]


@pytest.mark.parametrize(
    ("topics", "promote"),
    [((), "*"), (["payments"], "paymnts*"), (["payments"], "paymnts")],
)
def test_a_promotion_that_matches_no_topic_is_not_ready(topics, promote):
    shown = condition(*(TopicStatus(name, "Mirroring") for name in topics), promote=(promote,))
    assert shown.reason == "Promoting"
    assert f"{promote} matches no topic" in shown.message
    assert shown.details["topicCounts"]["total"] == len(topics)


async def test_a_renamed_mirror_holds_its_topics_until_the_new_one_can_take_them(
    operator, mirrored
):
    late = {"sasl": SASL["sasl"] | {"credentialsSecretRef": {"name": "late"}}}
    operator.put(new := mirror("new", source=late))
    await operator.remove(mirror())
    assert operator.reasons(new) == ["SecretNotFound"]
    assert operator.topic().is_mirroring
    operator.secrets[HOME, "late"] = LOGIN
    await operator.apply()
    assert operator.reasons(new) == ["MirrorNotRunning"]
    assert "deleted mirror old" in operator.condition(new).message
    assert operator.topic().is_mirroring

    report = dataclasses.replace(operator.client.last, mirror_statuses={"new": HEALTHY})
    plan = operator.planner.plan(parse(cluster()), [parse(new)], operator.secrets, report)
    assert admin.SetMirror("old", None) in plan.changes
    await operator.api.apply(plan.changes, admin.Known())
    assert (operator.topic().origin.mirror, operator.topic().is_mirroring) == ("new", True)


@pytest.mark.parametrize(
    "other",
    [
        mirror("new", source={"bootstrapServers": "127.0.0.1:2"}),
        mirror("new", topics={"exclude": ["orders"]}),
        mirror("new", targetNamespace="shop"),
    ],
)
async def test_an_unrelated_mirror_does_not_hold_up_a_removal(operator, mirrored, other):
    operator.put(other)
    await operator.remove(mirror())
    assert not operator.topic().is_mirroring
