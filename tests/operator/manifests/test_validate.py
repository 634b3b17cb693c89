import json
import os
import subprocess
import sys

import pytest
import yaml
from typer.testing import CliRunner

from lakestream.cli.failure import Failure
from lakestream_operator.cli.main import app
from lakestream_operator.manifests.load import read_manifests
from tests.support.manifests import (
    ROOT,
    as_yaml,
    baseline,
    catalog,
    cluster,
    policy,
    secret,
    stream,
    user,
)

BODIES = [cluster(), catalog(), baseline(), stream(partitions=3, properties={"team": "Zoë 🛒"})]
CLEAN = as_yaml(*BODIES)
ANCHORED = """
x-ref: &ref {name: demo, namespace: data}
kind: List
apiVersion: v1
items:
- &first
  apiVersion: lakestream.io/v1alpha1
  kind: LakestreamCluster
  metadata: &meta {name: demo, namespace: data}
  spec:
- <<: *first
  kind: TableCatalog
  metadata: {<<: *meta, name: lake}
  spec: {clusterRef: *ref, type: ICEBERG}
- <<: *first
  kind: MaterializationPolicy
  metadata: {<<: *meta, name: tables}
  spec: {clusterRef: *ref, catalogRef: lake}
- <<: *first
  kind: Stream
  metadata: {<<: *meta, name: orders}
  spec: {clusterRef: *ref, partitions: 3.0, retention: , properties: {team: Zoë 🛒}}
"""
EXPORTED = [
    body
    | {
        "metadata": body["metadata"] | {"resourceVersion": "7", "managedFields": [{}]},
        "status": {"observedGeneration": 1, "conditions": [{"type": "Ready"}]},
    }
    for body in BODIES
]
OTHERS = "kind: Stream\napiVersion: jetstream.nats.io/v1beta2\n---\nreplicas: 3\n---\n"
AS_SAVED = {
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "joined files with boms": b"---\n".join(as_yaml(b).encode("utf-8-sig") for b in BODIES),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "json in utf-16": json.dumps(BODIES, indent=4).replace("\n", "\r\n").encode("utf-16"),
    "comments, empty documents": f"---\n# one\n---\n{CLEAN}---\n\n--- # two\n".encode(),
    "anchors": ANCHORED.encode(),
    "json list": json.dumps({"apiVersion": "v1", "kind": "List", "items": BODIES}).encode(),
    "json array with tabs": json.dumps(BODIES, indent="\t").encode(),
    "json stream": "\n".join(map(json.dumps, BODIES)).encode(),
    "other kinds": (OTHERS + as_yaml(secret("s", key="value"), *BODIES)).encode(),
    "exported": yaml.safe_dump({"kind": "List", "items": EXPORTED}).encode(),
}


def run(*arguments):
    result = CliRunner().invoke(app, ["validate", "-o", "json", *map(str, arguments)])
    if result.exit_code != 0 and not isinstance(result.exception, SystemExit):
        raise result.exception
    answer = json.loads(result.stdout)
    assert result.exit_code == (not answer["valid"]) == bool(answer["problems"])
    return answer


@pytest.fixture
def check(tmp_path):
    def check(*content):
        file = tmp_path / "all.yaml"
        first = content[0] if isinstance(content[0], str | bytes) else as_yaml(*content)
        file.write_bytes(first.encode() if isinstance(first, str) else first)
        return run("-f", file)

    return check


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_as_people_save_it_gives_the_same_result(check, tmp_path, form):
    assert check(AS_SAVED[form]) == {
        "valid": True,
        "resources": 4,
        "problems": [],
        "streams": [{"namespace": "data", "name": "orders", "table": "lake.data.orders"}],
    }
    saved = read_manifests([tmp_path]).resources
    check(CLEAN)
    assert saved == read_manifests([tmp_path]).resources


def test_take_over_from_without_a_namespace_is_told_its_form(check):
    (problem,) = check(cluster(takeOverFrom="main"))["problems"]
    assert problem["message"] == "must be a cluster's namespace and name, as in streaming/main"


def test_a_node_port_needs_an_address_and_a_load_balancer_does_not(check):
    def exposed(service_type):
        return cluster(external={"serviceType": service_type, "allowInsecure": True})

    (problem,) = check(exposed("NodePort"))["problems"]
    assert problem["field"] == "spec.external"
    assert "needs advertisedAddress" in problem["message"]
    assert check(exposed("LoadBalancer"))["valid"]


def test_every_problem_has_its_file_line_and_field(check, tmp_path):
    answer = check(
        "apiVersion: lakestream.io/v1alpha1\r\n"
        "kind: Stream\r\n"
        "metadata: {name: a}\r\n"
        "spec:\r\n"
        "  clusterRef: {name: demo}\r\n"
        "  partitons: 3\r\n"
        "  grants:\r\n"
        "    - {namespace: x, operations: [Read]}\r\n"
        "    - {namespace: z, operations: [read]}\r\n"
        "---\r\n"
        "apiVersion: lakestream.io/v1alpha1\r\n"
        "kind: Stream\r\n"
        "metadata: {name: b}\r\n"
        "spec:\r\n"
        "  clusterRef: {name: demo}\r\n"
        "  config:\r\n"
        "    cleanup.policy: delete\r\n"
        "    retention.sm: 5\r\n"
    )
    problems = answer["problems"]
    assert {problem["file"] for problem in problems} == {str(tmp_path / "all.yaml")}
    assert [(p["line"], p["name"], p["field"], p["message"].split("; ")[-1]) for p in problems] == [
        (6, "a", "spec.partitons", "did you mean partitions?"),
        (9, "a", "spec.grants[1].operations[0]", "did you mean Read?"),
        (18, "b", "spec.config.retention.sm", "did you mean retention.ms?"),
    ]


TWO_TENANTS = cluster(allowedNamespaces=["shop", "bank"])
MARTS = {"namespace": "marts", "name": "all"}


@pytest.mark.parametrize(
    ("bodies", "field", "words"),
    [
        ([cluster("other"), stream()], "spec.clusterRef", "data/demo does not exist"),
        ([cluster(), stream(namespace="shop")], "spec.clusterRef", "allowedNamespaces"),
        ([catalog(), baseline(catalogRef="lakes")], "spec.catalogRef", "did you mean lake?"),
        ([catalog(), policy(catalogRef="lake")], "spec.streamRef", "data/orders does not exist"),
        ([stream(), policy()], "spec.catalogRef", "has no baseline"),
        ([stream(), stream("b", topicName="orders")], "spec.topicName", "belongs to Stream"),
        ([TWO_TENANTS, stream(namespace="shop"), stream(namespace="bank")], "spec.topicName", "an"),
        ([catalog(), baseline(), baseline("second")], "spec", "already this namespace's baseline"),
        ([catalog(), baseline(), stream("a.b"), stream("a-b")], "spec", "lake.data.a_b is already"),
        (
            [catalog(), baseline(), stream(), policy(), policy("b", of="orders")],
            "spec.streamRef",
            "already has",
        ),
        (
            [
                catalog(),
                stream(namespace="shop"),
                policy(namespace="shop", catalogRef="lake", tableIdentifier=MARTS),
            ],
            "spec.tableIdentifier",
            "spec.access",
        ),
        (
            [catalog(), baseline(), stream(), policy(connectionOverrides={"uri": "x"})],
            "spec.connectionOverrides.uri",
            "allowedOverrides",
        ),
        (
            [catalog(type="DELTA"), baseline(evolution={"dropColumn": True})],
            "spec.evolution.dropColumn",
            "DELTA cannot",
        ),
        (
            [catalog(), baseline(tableNaming={"tableNameTemplate": "${topic}"})],
            "spec.tableNaming.tableNameTemplate",
            "unknown variable",
        ),
        (
            [
                catalog(),
                baseline(tableNaming={"tableNameTemplate": "${stream.property.team}"}),
                stream(),
            ],
            "spec",
            "missing stream property 'team'",
        ),
        (
            [cluster(defaultMaterialization={"catalogRef": "lake"})],
            "spec.defaultMaterialization.catalogRef",
            "does not exist",
        ),
        ([catalog(connection={"py-io-impl": "x"})], "spec.connection.py-io-impl", "load code"),
        (
            [catalog(), baseline(framework={"errorHandling": {"mode": "LOG", "dlqTopic": "bad"}})],
            "spec.framework.errorHandling.dlqTopic",
            "has no topic bad",
        ),
        ([catalog(type="ICEBURG")], "spec.type", "did you mean ICEBERG?"),
        ([TWO_TENANTS, catalog(namespace="shop")], "metadata.namespace", "cluster's namespace"),
        ([stream(schema={"type": "AVRO", "definition": "{"})], "spec.schema.definition", ""),
        (
            [stream(retention={"time": "1d"}, config={"retention.ms": 1})],
            "spec.config.retention.ms",
            "keep one",
        ),
        ([stream(topicName="..")], "spec.topicName", "not a topic name"),
        (
            [stream(suspend=True, config={"cleanup.policy": "x"})],
            "spec.config.cleanup.policy",
            "must be",
        ),
        ([cluster(broker={"flushInterval": "0s"})], "spec.broker.flushInterval", "from 1ms to 10s"),
        ([stream(), stream()], "metadata.name", "already defined at"),
        ([stream() | {"kind": "Streams"}], "kind", "did you mean Stream?"),
        ([stream() | {"apiVersion": "lakestream.io/v1"}], "apiVersion", "lakestream.io/v1alpha1"),
        ([stream() | {"apiVersion": "lakestrem.io/v1alpha1"}], "apiVersion", "lakestream.io/"),
        ([cluster() | {"sepc": {}}], "sepc", "did you mean spec?"),
        ([stream(metadata={"namspace": "x"})], "metadata.namspace", "did you mean namespace?"),
        ([stream() | {"metadata": None}], "metadata", "is required"),
        ([stream(), secret("s") | {"data": {"key": "not base64!"}}], "data", "base64"),
    ],
)
def test_references_conflicts_and_slips_are_named(check, bodies, field, words):
    (problem,) = check(*bodies)["problems"]
    assert problem["field"] == field
    assert words in problem["message"]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        ("a: 1\nb:\n\tc: 2\n", 3, "spaces, not tabs"),
        ("a: 1\nb:\xa02\nc: 3\n", 3, "no-break space"),
        ("```yaml\na: 1\n```\n", 1, "Markdown fence"),
        ("a: 1\nb: [\n", 2, "invalid YAML"),
        ("kind: Stream\nspec: {}\nkind: Stream\n", 3, "kind is given twice"),
        ("a: 1\nb: {{ .Values.b }}\n", 2, "unrendered template"),
        ("a: 1\nb: \x01\n", 2, "control character"),
        ("a: 1\nb: caf\xe9\n".encode("latin-1"), 2, "save it as UTF-8"),
        ("a: caf\xe9\n".encode("utf-16-be"), 1, "save it as UTF-8"),
        ("a: &a [*a]\n", 1, "nested more than"),
        ("[" * 100_000, 1, "nest"),
        (BOMB, 1, "aliases add more than"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 25 else "",
)
def test_a_file_that_cannot_be_read_says_where_and_why(check, content, line, words):
    (problem,) = check(content)["problems"]
    assert problem["line"] == line
    assert words in problem["message"]


def test_secrets_need_not_be_in_the_files_and_values_are_never_echoed(check):
    source = {"secretKeyRef": {"name": "absent", "key": "token"}}
    assert check(catalog(connectionFrom={"token": source}), user())["valid"]
    answer = check(cluster(schemaRegistry={"url": "https://me:MARKER@registry"}))
    assert not answer["valid"]
    assert "MARKER" not in json.dumps(answer)


def test_dates_and_clock_times_stay_text(check, tmp_path):
    check(
        as_yaml(stream(properties={"a": "A", "b": "B"}))
        .replace("a: A", "a: 2026-01-01")
        .replace("b: B", "7: 1:30")
    )
    (resource,) = read_manifests([tmp_path]).resources.values()
    assert resource.spec.properties == {"a": "2026-01-01", "7": "1:30"}


def test_folders_are_searched_and_a_file_is_read_once(tmp_path):
    for name in ("a/b/one.yml", "two.JSON", ".git/three.yaml", "four.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        body = stream((tmp_path / name).stem)
        del body["metadata"]["namespace"]
        (tmp_path / name).write_text(json.dumps(body))
    answer = run("-f", tmp_path, tmp_path / "a", "-n", "shop")
    assert answer["streams"] == [
        {"namespace": "shop", "name": name, "table": None} for name in ("one", "two")
    ]
    with pytest.raises(Failure, match=r"found no lakestream\.io"):
        (tmp_path / "empty").mkdir()
        run("-f", tmp_path / "empty")


def test_the_command_reads_standard_input_and_fails_in_one_line(tmp_path):
    def lakestream(*arguments, text=""):
        command = [sys.executable, "-m", "lakestream_operator", "validate", *arguments]
        ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
        return subprocess.run(
            command, input=text, capture_output=True, text=True, cwd=tmp_path, env=ascii_only
        )

    done = lakestream("-f", "-", text=CLEAN + "---\n" + as_yaml(stream("b", **{"\x1b[2Jë": 0})))
    assert (done.returncode, done.stderr) == (1, "")
    first, problem, last = done.stdout.splitlines()
    assert (first, last) == ("Stream data/orders -> lake.data.orders", "5 resources, 1 problem")
    line = CLEAN.count("\n") + 11
    assert problem.startswith(f"<stdin>:{line}: Stream data/b: spec.\\x1b[2J\\xeb: unknown")
    done = lakestream("-f", "absent.yaml")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "lakestream: absent.yaml: no such file or folder\n"


def test_a_stream_s_additional_tables_are_named(tmp_path):
    table = {"additional": True, "tableIdentifier": {"namespace": "data", "name": "all"}}
    (tmp_path / "a.yaml").write_text(as_yaml(*BODIES, policy("history", of="orders", **table)))
    [found] = run("-f", tmp_path)["streams"]
    assert found["additionalTables"] == {"history": "lake.data.all"}
    printed = CliRunner().invoke(app, ["validate", "-f", str(tmp_path)]).stdout
    assert printed.startswith("Stream data/orders -> lake.data.orders, lake.data.all\n")


EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    "path",
    [EXAMPLES, *sorted(EXAMPLES.iterdir()), *sorted(EXAMPLES.glob("sinks/*.yaml"))],
    ids=lambda path: path.name,
)
def test_every_example_is_valid(path):
    answer = run("-f", path)
    assert answer["problems"] == []
    assert answer["streams"]
