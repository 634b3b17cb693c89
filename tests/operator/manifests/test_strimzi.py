"""`lakestream import strimzi`: what it carries over, and that it never grants or deletes more."""

import itertools
import json
import random

import msgspec
import pytest
import yaml

from lakestream.api.access import Access
from lakestream.api.users import Operation, Rule, User
from lakestream.cli.failure import Failure
from lakestream_operator.manifests.strimzi.acls import access_rules
from lakestream_operator.manifests.strimzi.convert import import_strimzi
from lakestream_operator.manifests.strimzi.models import Acl
from lakestream_operator.resources.base import ClusterRef
from tests.support.manifests import ROOT, as_yaml, secret

SCRAM = {"type": "scram-sha-512"}


def strimzi(kind, name, spec, status=None, **metadata):
    metadata = {
        "name": name,
        "namespace": "kafka",
        "labels": {"strimzi.io/cluster": "old"},
    } | metadata
    head = {"apiVersion": "kafka.strimzi.io/v1beta2", "kind": kind}
    return head | {"metadata": metadata, "spec": spec, "status": status}


def topic(name="orders", config=None, **metadata):
    return strimzi("KafkaTopic", name, {"partitions": 3, "config": config}, **metadata)


def kafka(config=None, **spec):
    return strimzi("Kafka", "old", {"kafka": {"config": config}, **spec})


def acl(operations, name="orders", kind="topic", pattern="literal", **more):
    resource = {"type": kind, "name": name, "patternType": pattern}
    return {"resource": resource, "operations": operations.split(), **more}


def user(*acls, name="app", login=SCRAM, **metadata):
    spec = {"authentication": login, "authorization": {"type": "simple", "acls": list(acls)}}
    return strimzi("KafkaUser", name, spec, **metadata)


@pytest.fixture
def imported(tmp_path):
    def run(*bodies, target=None, only=None):
        (file := tmp_path / "in.yaml").write_text(as_yaml(*bodies))
        result = import_strimzi([file], None, target, only)
        result.specs = {body["metadata"]["name"]: body["spec"] for body in result.resources}
        result.fields = [finding.problem.field for finding in result.left_out]
        return result

    return run


def test_the_example_passes_validate_and_lists_what_is_left_out(shell):
    source = ROOT / "examples/migration/strimzi.yaml"
    done = shell.run("import", "strimzi", "-f", source, "--cluster", "streaming/next")
    assert done.returncode == 0, done.stderr
    stream, login = yaml.safe_load_all(done.stdout)
    reference = {"clusterRef": {"name": "next", "namespace": "streaming"}}
    assert stream["spec"] == reference | {"partitions": 6, "retention": {"time": "30d"}}
    assert login["spec"] == reference | {
        "username": "billing",
        "passwordSecretRef": {"name": "billing", "key": "password"},
        "access": [
            {"topic": "payments", "operations": ["Read", "Write"]},
            {"group": "billing-*", "operations": ["Read"]},
        ],
    }
    assert done.stdout == source.with_name("imported.yaml").read_text()
    lines = source.read_text().splitlines()
    for field, listed in zip(("replicas", "quotas"), done.stderr.splitlines(), strict=True):
        assert f": spec.{field}: " in listed
        assert f"{field}:" in lines[int(listed.removeprefix(f"{source}:").split(":")[0]) - 1]
    (shell.folder / "out.yaml").write_text(done.stdout)
    assert "2 resources, no problems" in shell.output("validate", "-f", "out.yaml")


def test_names_that_look_like_numbers_stay_text(shell):
    names = ["1e3", "0o17", "09", "y"]
    (shell.folder / "in.json").write_text(json.dumps([topic(name) for name in names]))
    text = shell.output("import", "strimzi", "-f", "in.json")
    assert all(f"name: '{name}'" in text for name in names)


def test_an_export_in_json_gives_the_same_as_clean_files(imported, tmp_path):
    clean = [
        topic(config={"retention.ms": 604800000, "cleanup.policy": "compact,delete"}),
        user(acl("Read")),
    ]
    exported = json.loads(json.dumps(clean))
    for body in exported:
        body["apiVersion"] = "kafka.strimzi.io/v1"
        body["metadata"] |= {
            "uid": "1",
            "annotations": {"kubectl.kubernetes.io/last-applied-configuration": "{}"},
        }
        body["metadata"]["labels"]["app.kubernetes.io/instance"] = "argo-app"
        body["status"] = {"conditions": [{"type": "Ready", "status": "True"}], "topicId": "x"}
    exported[0]["spec"]["config"] = {
        "retention.ms": 6.048e8,
        "cleanup.policy": ["compact", "delete"],
    }
    exported[1]["spec"]["authorization"]["acls"] = [
        {"resource": {"type": "topic", "name": "orders"}, "operation": "Read", "host": "*"}
    ]
    (folder := tmp_path / "export").mkdir()
    for name in ("all.json", "again.json"):
        (folder / name).write_text(json.dumps({"kind": "List", "items": [secret("s"), *exported]}))
    assert import_strimzi([folder], None, None, None).resources == imported(*clean).resources


@pytest.mark.parametrize(
    ("config", "brokers", "retention", "rest"),
    [
        ({}, None, {"time": "unlimited"}, None),
        ({}, {}, None, None),
        ({}, {"log.retention.hours": 720}, {"time": "30d"}, None),
        ({}, {"log.retention.hours": "+720"}, {"time": "30d"}, None),
        ({}, {"log.retention.hours": -1}, {"time": "unlimited"}, None),
        ({}, {"log.retention.minutes": 5, "log.retention.hours": 1}, {"time": "5m"}, None),
        ({}, {"log.retention.ms": 1500, "log.retention.minutes": 5}, {"time": "1500ms"}, None),
        ({}, {"log.retention.hours": "${env:HOURS}"}, {"time": "unlimited"}, None),
        ({}, {"log.cleanup.policy": "compact"}, None, {"cleanup.policy": "compact"}),
        ({"retention.ms": "7200000"}, {"log.retention.ms": 1}, {"time": "2h"}, None),
        ({"retention.ms": 2**63 - 2}, {}, {"time": f"{2**63 - 2}ms"}, None),
        ({"retention.ms": "30d"}, {"log.retention.ms": 1}, {"time": "unlimited"}, None),
        ({"retention.bytes": 2**30}, {}, {"size": "1Gi"}, None),
        ({"cleanup.policy": "compacted"}, {}, None, {"cleanup.policy": ""}),
        (
            {"cleanup.policy": "compact"},
            {"log.cleaner.enable": False},
            None,
            {"cleanup.policy": ""},
        ),
        ({"max.message.bytes": 10**8}, {}, None, {"max.message.bytes": "16777216"}),
    ],
)
def test_a_stream_deletes_no_more_than_its_topic_did(imported, config, brokers, retention, rest):
    spec = imported(topic(config=config), *([] if brokers is None else [kafka(brokers)])).specs[
        "orders"
    ]
    assert (spec.get("retention"), spec.get("config")) == (retention, rest)
    assert "deletionPolicy" not in spec


def test_resources_whose_spec_may_not_be_in_force_are_listed_and_left_out(imported):
    result = imported(
        kafka(),
        strimzi("KafkaTopic", "offsets---84e7", {"topicName": "__consumer_offsets"}),
        topic("a", annotations={"strimzi.io/managed": "false"}),
        topic("b", status={"conditions": [{"type": "Ready", "status": "False"}]}),
        user(acl("All"), annotations={"strimzi.io/pause-reconciliation": "true"}),
        strimzi("KafkaConnector", "sink", {}),
        strimzi("KafkaTopic", "kept", {"topicName": "Kept_1"}),
    )
    assert result.specs == {"kept": {"clusterRef": {"name": "old"}, "topicName": "Kept_1"}}
    listed = [finding.resource.name for finding in result.left_out]
    assert listed == ["offsets---84e7", "a", "b", "app", "sink"]


def test_each_user_keeps_its_name_and_its_password_secret(imported):
    own = {"valueFrom": {"secretKeyRef": {"name": "vault", "key": "pw", "optional": False}}}
    result = imported(
        kafka(entityOperator={"userOperator": {"secretPrefix": "kafka-"}}),
        user(acl("Read"), name="svc.orders"),
        user(acl("Read"), name="own", login=SCRAM | {"password": own}),
        user(acl("Read"), name="exported", status={"secret": "elsewhere"}),
        user(acl("Read"), name="mutual", login={"type": "tls"}),
    )
    assert {s["username"]: s.get("passwordSecretRef") for s in result.specs.values()} == {
        "svc.orders": {"name": "kafka-svc.orders", "key": "password"},
        "own": {"name": "vault", "key": "pw"},
        "exported": {"name": "elsewhere", "key": "password"},
        "mutual": None,
    }
    assert result.fields == ["spec.authentication.type"]


@pytest.mark.parametrize(
    ("acls", "rules", "listed"),
    [
        ([acl("All", "*")], {"*": "Read Write Create Delete Alter"}, []),
        ([acl("Read", host="10.0.0.1")], {}, ["[0].host"]),
        ([acl("Read", "orders*")], {}, ["[0].resource.name"]),
        ([acl("Read", "*", pattern="prefix")], {}, ["[0].resource.name"]),
        ([acl("Alter")], {"orders": "Describe"}, ["[0].operations"]),
        ([acl("Alter"), acl("AlterConfigs", "*")], {"orders": "Alter"}, ["[1].operations"]),
        (
            [acl("Read"), acl("Create", kind="cluster")],
            {"orders": "Read Create"},
            ["[1].operations"],
        ),
        ([acl("Write"), acl("IdempotentWrite", kind="cluster")], {"orders": "Write"}, []),
        (
            [
                acl("Read Write", "*"),
                acl("Write", "pay", pattern="prefix", type="deny", host="::1"),
            ],
            {"*": "Read", "orders": "Write"},
            ["[0].operations", "[1].type"],
        ),
    ],
)
def test_acls_become_the_rules_that_they_fully_allow(imported, acls, rules, listed):
    result = imported(kafka(), topic(), topic("payments"), user(*acls))
    access = result.specs["app"].get("access", ())
    assert {rule["topic"]: " ".join(rule["operations"]) for rule in access} == rules
    assert result.fields == [f"spec.authorization.acls{field}" for field in listed]


def kafka_allows(acls, operation, name, host):
    def applies(each, *operations):
        pattern = each["resource"]
        named = (
            name.startswith(pattern["name"])
            if pattern["patternType"] == "prefix"
            else pattern["name"] in (name, "*")
        )
        return (
            named and each["host"] in ("*", host) and {"All", *operations} & {*each["operations"]}
        )

    implying = ["Read", "Write", "Delete", "Alter"] if operation == "Describe" else []
    denied = any(applies(each, operation) for each in acls if each["type"] == "deny")
    return not denied and any(
        applies(each, operation, *implying) for each in acls if each["type"] == "allow"
    )


def test_no_mix_of_acls_gives_a_right_that_kafka_refused():
    chance, allowed = random.Random(1), 0
    operations = [*map(str, Operation), "AlterConfigs", "DescribeConfigs", "All"]
    for _ in range(400):
        acls = [
            acl(
                " ".join(chance.sample(operations, 2)),
                chance.choice(["*", "a", "ab", "abc", "a*", "b"]),
                pattern=chance.choice(["literal", "prefix"]),
                type=chance.choice(["allow", "allow", "deny"]),
                host=chance.choice(["*", "*", "*", "h1"]),
            )
            for _ in range(chance.randint(1, 5))
        ]
        rules = access_rules(list(map(Acl.model_validate, acls)), ["ab", "b"], lambda *_: None)
        access = Access("kafka", User("u", "kafka", None, msgspec.convert(rules, tuple[Rule, ...])))
        for operation, name in itertools.product(Operation, ["a", "ab", "abc", "abcd", "b", "c"]):
            if access.topic(operation, name, None):
                allowed += 1
                meant = [operation, "AlterConfigs"] if operation == "Alter" else [operation]
                for each, host in itertools.product(meant, ["h1", "h2"]):
                    assert kafka_allows(acls, each, name, host), (acls, each, name)
    assert allowed > 500


def test_users_of_another_namespace_get_grants(imported):
    bodies = (
        topic(),
        topic("payments"),
        user(acl("Read", "ord", pattern="prefix"), namespace="apps"),
    )
    specs = imported(*bodies, target=ClusterRef(name="demo", namespace="data")).specs
    assert specs["orders"]["grants"] == [{"namespace": "apps", "operations": ["Read"]}]
    assert "grants" not in specs["payments"]


def test_a_user_is_told_that_mirrored_groups_are_of_the_topics_namespace(imported):
    rights = acl("Read"), acl("Read", "billing", kind="group")
    target = ClusterRef(name="demo", namespace="data")
    assert imported(kafka(), topic(), user(*rights), target=target).fields == []
    apart = imported(kafka(), topic(), user(*rights, namespace="apps"), target=target)
    assert apart.fields == ["metadata.namespace"]
    assert "move it and its password's Secret to kafka" in str(apart.left_out[0])


@pytest.mark.parametrize("only", [None, "old"])
def test_what_strimzi_has_not_taken_up_is_listed_and_left_out(imported, only):
    short, ready = {"retention.ms": 1}, {"conditions": [{"type": "Ready", "status": "True"}]}
    result = imported(
        kafka(),
        topic("kept", generation=2, status=ready | {"observedGeneration": 2}),
        topic("edited", short, generation=3, status=ready | {"observedGeneration": 2}),
        topic("unseen", short, generation=1),
        topic("unlabelled", short, labels={}),
        user(acl("All", "*"), labels={}, namespace="other"),
        only=only,
    )
    assert list(result.specs) == ["kept"]
    listed = [finding.resource.name for finding in result.left_out]
    assert listed == ["edited", "unseen", "unlabelled", "app"]


def test_files_without_any_cluster_label_are_imported(imported):
    assert list(imported(topic(labels={}), target=ClusterRef(name="demo")).specs) == ["orders"]


def test_a_topic_that_a_mirror_passes_over_is_listed(imported):
    result = imported(kafka(), strimzi("KafkaTopic", "schemas", {"topicName": "_schemas"}))
    assert list(result.specs) == ["schemas"]
    assert "stays empty unless" in str(*result.left_out)


def test_no_deployment_tools_mark_is_carried_over(imported):
    marks = [
        *("kapp.k14s.io/app", "applyset.kubernetes.io/part-of", "config.k8s.io/owning-inventory"),
        *("configsync.gke.io/manager", "objectset.rio.cattle.io/hash", "tanka.dev/environment"),
    ]
    labels = dict.fromkeys([*marks, "team"], "a") | {"strimzi.io/cluster": "old"}
    (stream,) = imported(topic(labels=labels)).resources
    assert stream["metadata"]["labels"] == {"team": "a"}


def test_two_kafkas_are_never_merged(imported):
    bodies = topic(), user(acl("All", "*"), labels={"strimzi.io/cluster": "test"})
    with pytest.raises(Failure, match="old, test; choose one with --kafka"):
        imported(*bodies)
    assert list(imported(*bodies, only="old").specs) == ["orders"]
    namesake = topic("other", namespace="test"), user(acl("All", "*"), namespace="test")
    with pytest.raises(Failure, match="KafkaTopics are in the namespaces kafka, test"):
        imported(topic(), *namesake, target=ClusterRef(name="demo", namespace="data"))


@pytest.mark.parametrize(
    ("bodies", "said"),
    [
        ([user(acl("Read", hots="10.0.0.1"))], "acls[0].hots: unknown field; did you mean host?"),
        ([user(acl("Read", type="Deny"))], "acls[0].type: must be allow or deny"),
        ([user(acl("Read", name=None, type="deny"))], "acls[0]: resource.name is required"),
        ([topic(), topic(config={"retention.ms": 1})], "render overlays and patches first"),
        (
            [topic(), strimzi("KafkaTopic", "z", {"topicName": "orders"})],
            "belongs to Stream orders",
        ),
        ([strimzi("KafkaTopic", "wide", {"partitions": 10_001})], "spec.partitions: must be less"),
    ],
)
def test_input_that_could_be_misread_stops_the_import(imported, bodies, said):
    result = imported(*bodies)
    assert not result.resources
    assert said in str(result.problems[0])
