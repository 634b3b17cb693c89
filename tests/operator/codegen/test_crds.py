"""The CRDs on a real API server, which must agree with the models about every resource."""

import json
import ssl
import urllib.error
import urllib.request

import pytest
import yaml

from lakestream_operator.codegen.crds import generated_files
from lakestream_operator.resources import KINDS, Invalid, parse
from lakestream_operator.resources.base import Model
from tests.support.manifests import (
    HOME,
    ROOT,
    baseline,
    catalog,
    cluster,
    mirror,
    policy,
    stream,
    user,
)
from tests.support.servers import Etcd, KubeApiServer
from tests.support.waiting import until

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
STORES = {
    "objectStore": {"url": "s3://lake/demo"},
    "metadataStore": {"urlSecretRef": {"name": "db", "key": "uri"}},
}
SECURE = {"tls": {}, "authentication": "SCRAM-SHA-512"}
PEM = {"name": "ca", "key": "ca.crt"}
TABLE = {"namespace": "marts", "name": "orders"}


class Api:
    def __init__(self, server):
        self.server = server
        self.tls = ssl.create_default_context(cafile=server.ca_file)

    def call(self, method, path, body=None, **headers):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = urllib.request.Request(
            self.server.url + path,
            json.dumps(body).encode() if body else None,
            {"Authorization": f"Bearer {self.server.token}", "Content-Type": kind, **headers},
            method=method,
        )
        try:
            with urllib.request.urlopen(request, context=self.tls, timeout=60) as answer:
                return json.load(answer)
        except urllib.error.HTTPError as error:
            return json.load(error)

    def path(self, body):
        namespace, plural = body["metadata"]["namespace"], KINDS[body["kind"]].plural
        return f"/apis/lakestream.io/v1alpha1/namespaces/{namespace}/{plural}"

    def refusal(self, body):
        answer = self.call("POST", f"{self.path(body)}?dryRun=All&fieldValidation=Strict", body)
        return answer["message"] if answer["kind"] == "Status" else None

    def create(self, body):
        answer = self.call("POST", self.path(body), body)
        assert answer["kind"] == body["kind"], answer
        return answer, f"{self.path(body)}/{body['metadata']['name']}"


@pytest.fixture(scope="module")
def api():
    with Etcd() as etcd, KubeApiServer(etcd) as server:
        api = Api(server)
        for file in (ROOT / "crds").glob("*.yaml"):
            answer = api.call("POST", CRDS, yaml.safe_load(file.read_text()))
            assert answer["kind"] == "CustomResourceDefinition", answer["message"]
        for name in (HOME, "finance"):
            api.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        for body in (cluster(), stream(), catalog(), baseline(), user(), mirror()):
            until(lambda body=body: "items" in api.call("GET", api.path(body)), ignoring=ValueError)
        yield api


def framework(**fields):
    return policy(framework=fields)


BREAK_A_RULE = [
    policy(topics={"include": ["orders"]}),
    policy(defaultSchemaType="JSON"),
    policy(additional=True),
    cluster("a.b"),
    cluster("x" * 41),
    cluster(objectStore=STORES["objectStore"]),
    cluster(metadataStore=STORES["metadataStore"]),
    cluster(embedded={}, **STORES),
    cluster(takeOverFrom="data/earlier"),
    cluster(gc={"pod": {"securityContext": {"runAsUser": 1000}}}),
    cluster(broker={"replicas": 3}),
    cluster(compactor={"replicas": 2}),
    cluster(compactor={"pod": {"nodeSelector": {"disk": "ssd"}}}),
    cluster(compactor={"pod": {"tolerations": [{"operator": "Exists"}]}}),
    cluster(gc={"pod": {"affinity": {"nodeAffinity": {}}}}),
    cluster(gc={"pod": {"priorityClassName": "low"}}),
    cluster(**STORES | {"objectStore": {"url": "gs://lake", "region": "europe-west1"}}),
    cluster(**STORES | {"objectStore": {"url": "az://lake", "externalEndpoint": "http://a"}}),
    cluster(external={"serviceType": "NodePort"}),
    cluster(external={"nodePort": 30094}),
    cluster(external={"serviceType": "ClusterIP", "nodePort": 30094}),
    cluster(external={"serviceType": "LoadBalancer"}, security={"tls": {}}),
    cluster(external={"serviceType": "NodePort"}, security={"authentication": "SCRAM-SHA-512"}),
    cluster(broker={"flushInterval": "0ms"}),
    cluster(broker={"flushInterval": "10s1ms"}),
    cluster(broker={"flushInterval": "1d"}),
    cluster(broker={"flushSize": 0}),
    cluster(broker={"flushSize": "33Mi"}),
    cluster(broker={"inlineRate": "65Mi"}),
    cluster(gc={"interval": "0m0.0s"}),
    cluster(trustedCAs=[{}]),
    cluster(trustedCAs=[{"secretKeyRef": PEM, "configMapKeyRef": PEM}]),
    cluster(serviceAccount={"name": "mine", "annotations": {"a": "b"}}),
    cluster(defaultMaterialization={}),
    cluster(defaultMaterialization={"catalogRef": "lake", "framework": {"writeMode": "UPSERT"}}),
    stream(schema={"type": "AVRO"}),
    stream(schema={"definition": "{}"}),
    stream(schema={"type": "JSON", "framing": "None"}),
    baseline(tableIdentifier=TABLE),
    baseline(connectionOverrides={"warehouse": "x"}),
    baseline(enabled=False),
    baseline(catalogRef=None),
    policy(tableNaming={"tableNameTemplate": "x"}),
    framework(writeMode="UPSERT"),
    policy(framework={"writeMode": "UPSERT"}, primaryKey=[]),
    framework(writeMode="CDC", cdc={"format": "FLAT"}),
    framework(startPosition="OFFSET"),
    framework(startPosition="TIMESTAMP"),
    framework(errorHandling={"mode": "SKIP", "dlqTopic": "bad"}),
    policy(table={"partitionBy": [{"column": "id", "transform": "BUCKET"}]}),
    policy(table={"partitionBy": [{"column": "id", "transform": "TRUNCATE", "parameter": "0"}]}),
    user(access=[{"operations": ["Read"]}]),
    user(access=[{"group": "a", "transactionalId": "a", "operations": ["Write"]}]),
    user(access=[{"topic": "a", "group": "b", "operations": ["Read"]}]),
    mirror("a.b"),
    mirror("x" * 64),
    mirror(source={"caSecretRef": PEM}),
    mirror(source={"tls": False, "clientCertificateSecretRef": {"name": "client"}}),
    mirror(source={"schemaRegistry": {"url": "http://registry", "caSecretRef": PEM}}),
]
BREAK_THE_SCHEMA = [
    user(username="a:b"),
    mirror(source={"sasl": {"mechanism": "GSSAPI", "credentialsSecretRef": {"name": "a"}}}),
    mirror(source={"schemaRegistry": {"url": "https://me:secret@registry"}}),
    mirror(topics={"include": ["orders-.+"]}),
    mirror(replicas=-1),
    cluster(broker={"flushInterval": "soon"}),
    cluster(broker={"flushSize": "4 MB"}),
    cluster(broker={"flushSize": -1}),
    cluster(external={"advertisedAddress": "kafka.example.com:0"}),
    cluster(external={"advertisedAddress": "kafka.example.com:65536"}),
    cluster(**STORES | {"objectStore": {"url": "file:///data"}}),
    cluster(**STORES | {"objectStore": {"url": "s3://key:secret@lake"}}),
    cluster(defaultMaterialization={"catalogRef": "lake", "tableIdentifier": TABLE}),
    stream(partitions=0),
    stream(partitions=10_001),
    stream(partitions="3"),
    stream(partitons=3),
    stream(clusterRef=None),
    stream(topicName="a b"),
    stream(retention={"time": 7}),
    stream(properties={"team": 7}),
    stream(suspend="true"),
    catalog(type="iceberg"),
    framework(startPosition="TIMESTAMP", startTimestamp="2026-01-01"),
    framework(startPosition="TIMESTAMP", startTimestamp="2026-01-01T00:00:00"),
    user(access=[{"topic": "a*b", "operations": ["Read"]}]),
    user(access=[{"topic": "a", "operations": []}]),
]
SOUND = [
    user(username="Legacy_App@corp"),
    mirror("1" * 63, source={"tls": True, "caSecretRef": PEM}, groups={"include": []}),
    mirror(promote=["orders", "pg.*"], replicas=0, pod={"env": [{"name": "A", "value": "b"}]}),
    cluster(),
    {**cluster(), "spec": None},
    cluster(broker={"flushInterval": "10s", "flushSize": "32Mi"}, gc={"gracePeriod": "0s"}),
    cluster(broker={"inlineRate": 0}),
    cluster(broker={"inlineRate": "64Mi"}),
    cluster(broker={"replicas": 0, "flushInterval": "1s500ms", "flushSize": 1048576}),
    cluster(broker={"replicas": 9, "pod": {"env": [{"name": "A", "value": "b"}]}}, **STORES),
    cluster(external={"serviceType": "NodePort", "nodePort": 30094, "allowInsecure": True}),
    cluster(external={"serviceType": "LoadBalancer"}, security=SECURE),
    cluster(trustedCAs=[{"configMapKeyRef": PEM}], allowedNamespaces=["*"]),
    cluster(external={"advertisedAddress": "[::1]:65535"}),
    cluster(gc={"pod": {"affinity": {}, "labels": {}, "tolerations": [], "priorityClassName": ""}}),
    cluster(compactor={"pod": {"resources": {"limits": {"cpu": 1}}, "env": [{"name": "A"}]}}),
    cluster(gc={"pod": {"nodeSelector": {"disk": "ssd"}}}, **STORES),
    cluster(serviceAccount={"name": "", "annotations": {"a": "b"}}),
    stream(retention=None, topicName="Orders_v2"),
    stream(retention={"time": "unlimited", "size": "unlimited"}),
    stream(config={"retention.ms": 5, "min.cleanable.dirty.ratio": 0.5, "a": True, "b": "c"}),
    stream(schema={"type": "PROTOBUF", "definition": "x", "framing": "None"}),
    framework(writeMode="CDC"),
    framework(startPosition="TIMESTAMP", startTimestamp="2026-01-01T00:00:00.5+02:00"),
    policy(framework={"writeMode": "UPSERT"}, primaryKey=["id"], tableIdentifier=TABLE),
    policy(enabled=False),
    user(access=[{"topic": "*", "operations": ["Read"]}, {"group": "a-*", "operations": ["Read"]}]),
]


def test_a_broken_rule_gets_the_same_words_from_the_server_and_offline(api):
    for body in BREAK_A_RULE:
        (problem,) = parse(body).problems
        assert problem.message in api.refusal(body), body


def test_every_offline_rule_has_such_a_case():
    def rules(model):
        yield from (rule.message for rule in model.rules if rule.holds)
        for subclass in model.__subclasses__():
            yield from rules(subclass)

    assert set(rules(Model)) == {parse(body).problems[0].message for body in BREAK_A_RULE}


def test_both_refuse_what_breaks_the_schema(api):
    for body in BREAK_THE_SCHEMA:
        assert isinstance(parse(body), Invalid), body
        assert api.refusal(body), body


def test_both_accept_what_is_sound(api):
    for body in SOUND:
        assert not isinstance(parse(body), Invalid), body
        assert api.refusal(body) is None


@pytest.mark.parametrize(
    ("body", "edit", "words"),
    [
        (stream("a", partitions=3), {"partitions": 2}, "partitions may only grow"),
        (stream("b"), {"topicName": "other"}, "topicName cannot change"),
        (stream("c", topicName="t"), {"topicName": None}, "topicName cannot change"),
        (stream("d"), {"clusterRef": {"name": "other"}}, "clusterRef cannot change"),
        (user("e"), {"clusterRef": {"namespace": "other"}}, "clusterRef cannot change"),
        (mirror("i"), {"targetNamespace": "shop"}, "targetNamespace cannot change"),
        (catalog("f"), {"type": "DELTA"}, "type cannot change"),
        (policy("g"), {"streamRef": None}, "streamRef cannot be added or removed"),
        (cluster("h"), STORES, "cannot change between embedded and external"),
    ],
)
def test_an_edit_that_would_strand_data_is_refused(api, body, edit, words):
    _, path = api.create(body)
    assert words in api.call("PATCH", path, {"spec": edit})["message"]
    assert api.call("PATCH", path, {"spec": {"suspend": True}})["spec"]["suspend"]


@pytest.mark.parametrize(
    ("name", "status", "may_change"),
    [
        ("never-ran", {}, True),
        ("empty", {"version": "0.1.0", "holdsData": False}, True),
        ("used", {"version": "0.1.0", "holdsData": True}, False),
        ("ran-under-an-earlier-operator", {"version": "0.1.0"}, False),
    ],
)
def test_a_bucket_changes_only_while_it_holds_no_data(api, name, status, may_change):
    _, path = api.create(cluster(name, **STORES))
    api.call("PATCH", f"{path}/status", {"status": status})
    answer = api.call("PATCH", path, {"spec": {"objectStore": {"url": "s3://other"}}})
    if may_change:
        assert answer["spec"]["objectStore"]["url"] == "s3://other"
    else:
        assert "url cannot change" in answer["message"]
    assert api.call("PATCH", path, {"spec": {"suspend": True}})["spec"]["suspend"]


def test_scale_works_on_a_cluster_that_never_set_replicas(api):
    _, path = api.create(cluster("scaled", **STORES))
    api.call("PATCH", f"{path}/status", {"status": {"replicas": 2, "selector": "a=b"}})
    scale = api.call("GET", f"{path}/scale")
    assert (scale["spec"], scale["status"]) == ({"replicas": 2}, {"replicas": 2, "selector": "a=b"})
    api.call("PATCH", f"{path}/scale", {"spec": {"replicas": 5}})
    assert api.call("GET", path)["spec"]["broker"] == {"replicas": 5}


def test_no_tunable_is_stored_and_a_new_resource_is_not_current(api):
    _, path = api.create(cluster("plain"))
    assert api.call("GET", path)["spec"] == {"broker": {"replicas": 2}}
    for body in (stream("plain"), catalog("plain"), baseline("plain"), user("plain")):
        _, path = api.create(body)
        stored = api.call("GET", path)
        assert (stored["spec"], stored["status"]) == (body["spec"], {"observedGeneration": -1})


def test_kubectl_get_shows_a_streams_table(api):
    _, path = api.create(stream("shown"))
    status = {
        "partitions": 6,
        "materialization": {
            "table": "lake.data.shown",
            "state": "RUNNING",
            "deadLetters": 2,
            "rescued": 3,
        },
        "conditions": [{"type": "Ready", "status": "True", "reason": "Applied"}],
    }
    api.call("PATCH", f"{path}/status", {"status": status})
    table = api.call("GET", path, Accept="application/json;as=Table;v=v1;g=meta.k8s.io")
    names = [column["name"] for column in table["columnDefinitions"]]
    row = dict(zip(names, table["rows"][0]["cells"], strict=True))
    assert [row[name] for name in ("Cluster", "Partitions", "Table", "State", "Ready")] == [
        *("demo", 6, "lake.data.shown", "RUNNING", "True")
    ]
    assert (row["Dead"], row["Rescued"]) == (2, 3)


@pytest.mark.parametrize(("name", "text"), generated_files().items(), ids=list(generated_files()))
def test_generated_files_match_the_models(name, text):
    assert (ROOT / name).read_text() == text, "run `make crds`"


def test_a_crd_fits_the_annotation_of_client_side_apply_and_describes_every_field():
    def undescribed(schema):
        for name, field in schema.get("properties", {}).items():
            yield from [name] * ("description" not in field)
            yield from undescribed(field.get("items") or field.get("additionalProperties") or field)

    for file in (ROOT / "crds").glob("*.yaml"):
        crd = yaml.safe_load(file.read_text())
        assert len(json.dumps(crd)) < 262_144 / 2
        schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        assert list(undescribed(schema)) == ["apiVersion", "kind", "metadata"]
