import json
from datetime import UTC, datetime

import pytest

from lakestream_operator.plan.conditions import SpecRejected
from lakestream_operator.plan.workloads import credentials
from lakestream_operator.plan.workloads.naming import Installation, key_of, values_of
from lakestream_operator.plan.workloads.planner import plan_workloads, reads
from lakestream_operator.resources import Key, parse
from tests.support import manifests
from tests.support.bodies import SECURE, STORES, store_secrets, stored_secret

NOW = datetime(2026, 1, 1, tzinfo=UTC)
OPERATOR = Installation("lakestream:1", "system")


def cluster(**spec):
    body = manifests.cluster(**spec)
    body["metadata"] |= {"uid": "u1", "labels": {"argocd.argoproj.io/instance": "app"}}
    return parse(body)


class Namespace:
    """Keeps what was planned, as an API server would."""

    def __init__(self, *bodies):
        self.objects = {}
        self.put(*store_secrets(), *bodies)

    def put(self, *bodies):
        for body in bodies:
            metadata = body["metadata"] | {"uid": f"uid-{body['metadata']['name']}"}
            self.objects[key_of(body)] = body | {"metadata": metadata}

    def plan(self, operator=OPERATOR, **spec):
        subject = cluster(**spec)
        observed = {key: self.objects[key] for key in reads(subject) if key in self.objects}
        plan = plan_workloads(subject, observed, operator, NOW)
        self.put(*plan.objects)
        for key in plan.unwanted:
            del self.objects[key]
        return plan

    def templates(self, **spec):
        plan = self.plan(**spec)
        assert plan.error is None
        return {
            body["metadata"]["name"]: body["spec"]["template"]
            for body in plan.objects
            if "template" in body.get("spec", {})
        }

    def __getitem__(self, kind_and_name):
        return self.objects[Key(kind_and_name[0], "data", kind_and_name[1])]


def restarted(before, after):
    return {name.removeprefix("demo-") for name in before if before[name] != after[name]}


def variables(container):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in container["env"]}


def test_each_role_has_its_own_workload_with_external_stores():
    planned = {f"{b['kind']} {b['metadata']['name']}" for b in Namespace().plan(**STORES).objects}
    assert planned == {
        "Secret demo-admin",
        "ServiceAccount demo-lakestream",
        "NetworkPolicy demo-lakestream",
        "PodDisruptionBudget demo-broker",
        "Service demo-kafka",
        "Service demo-broker",
        "StatefulSet demo-broker",
        "Deployment demo-compactor",
        "Deployment demo-gc",
    }


def test_an_embedded_cluster_is_one_pod_on_a_volume_that_outlives_it():
    namespace = Namespace()
    (template,) = namespace.templates(embedded={"size": "3Gi", "storageClassName": "fast"}).values()
    containers = template["spec"]["containers"]
    assert [container["args"] for container in containers] == [["broker"], ["compactor"], ["gc"]]
    ports = [port["containerPort"] for container in containers for port in container["ports"]]
    assert len(set(ports)) == len(ports)
    assert namespace["StatefulSet", "demo-broker"]["spec"]["replicas"] == 1
    claim = namespace["PersistentVolumeClaim", "demo-data"]
    assert claim["spec"]["resources"]["requests"] == {"storage": "3Gi"}
    assert claim["spec"]["storageClassName"] == "fast"
    assert "ownerReferences" not in claim["metadata"]


@pytest.mark.parametrize("spec", [{}, STORES, STORES | {"security": SECURE}])
def test_planning_again_changes_nothing_and_copies_no_label_of_the_parent(spec):
    namespace = Namespace()
    first = namespace.plan(**spec).objects
    assert namespace.plan(**spec).objects == first
    assert "argocd.argoproj.io/instance" not in json.dumps(first)


def test_every_role_names_the_cluster_whose_stores_it_holds():
    for template in Namespace().templates(**STORES).values():
        owner = variables(template["spec"]["containers"][0])["LAKESTREAM_OWNER"]
        assert owner == "LakestreamCluster data/demo"


def test_no_secret_value_is_in_a_workload():
    namespace = Namespace()
    text = json.dumps(namespace.templates(**STORES))
    assert "marker" not in text
    assert values_of(namespace["Secret", "demo-admin"])["token"].decode() not in text


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"broker": {"replicas": 5}, "compactor": {"replicas": 3}}, set()),
        ({"kafka": {"autoCreateTopics": True}, "allowedNamespaces": ["shop"]}, set()),
        ({"gc": {"paused": True}}, set()),
        ({"broker": {"flushInterval": "1s"}}, {"broker"}),
        ({"security": SECURE}, {"broker"}),
        ({"compactor": {"interval": "1s"}}, {"compactor"}),
        ({"gc": {"gracePeriod": "2h"}}, {"gc"}),
        ({"schemaRegistry": {"url": "http://registry"}}, {"broker", "compactor"}),
        ({"serviceAccount": {"annotations": {"role": "new"}}}, {"broker", "compactor", "gc"}),
        ({"image": "lakestream:2"}, {"broker", "compactor", "gc"}),
    ],
)
def test_an_edit_restarts_only_the_pods_that_read_it(change, expected):
    namespace = Namespace()
    before = namespace.templates(**STORES)
    assert restarted(before, namespace.templates(**STORES, **change)) == expected


def test_an_operator_upgrade_restarts_nothing_under_a_pinned_image():
    namespace, spec = Namespace(), STORES | {"image": "lakestream:0"}
    before = namespace.templates(**spec)
    assert namespace.templates(operator=Installation("lakestream:2", "system"), **spec) == before


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (stored_secret("db", uri="postgresql://app:new@db/app"), {"broker", "compactor", "gc"}),
        (stored_secret("s3", AWS_ACCESS_KEY_ID="new"), {"broker", "compactor", "gc"}),
        (stored_secret("db", uri="postgresql://app:marker-db@db/app", other="new"), set()),
        (stored_secret("registry", username="a", password="new"), {"broker", "compactor"}),
        (stored_secret("proxy", url="new"), {"gc"}),
    ],
)
def test_a_changed_secret_restarts_only_the_pods_that_use_it(changed, expected):
    namespace = Namespace(stored_secret("registry", username="a", password="b"))
    proxy = {"name": "PROXY", "valueFrom": {"secretKeyRef": {"name": "proxy", "key": "url"}}}
    spec = STORES | {
        "schemaRegistry": {"url": "http://registry", "credentialsSecretRef": {"name": "registry"}},
        "gc": {"pod": {"env": [proxy]}},
    }
    before = namespace.templates(**spec)
    namespace.put(changed)
    assert restarted(before, namespace.templates(**spec)) == expected


@pytest.mark.parametrize(
    ("url", "stops"),
    [
        ("postgresql://app:rotated@db/app", False),
        ("postgres://v-app-2:rotated@db:5432/app?sslmode=verify-full\n", False),
        ("postgresql:///app?host=db&user=app&password=rotated", False),
        ("postgresql://app:rotated@db", False),
        ("postgresql://app:marker-db@restored/app", True),
        ("postgresql://app:marker-db@db:5433/app", True),
        ("postgresql://app:marker-db@db/restored", True),
        ("postgresql://restored:marker-db@db", True),
        ("postgresql://app:marker-db@db/app?host=restored", True),
        ("postgresql://app:marker-db@db/app?dbname=restored", True),
        ("postgresql://app:marker-db@db/app?options=-csearch_path%3Drestored", True),
    ],
)
def test_only_a_url_of_another_database_stops_every_workload(url, stops):
    namespace = Namespace()
    namespace.plan(**STORES)
    namespace.put(stored_secret("db", uri=url))
    stopped = {key.name for key in namespace.plan(**STORES).unwanted}
    assert stopped == ({"demo-broker", "demo-compactor", "demo-gc"} if stops else set())


@pytest.mark.parametrize("edited", [False, True])
def test_the_first_releases_pods_roll_unless_their_database_may_be_another(edited):
    namespace = Namespace()
    for template in namespace.templates(**STORES).values():
        del template["metadata"]["annotations"]["lakestream.io/stores"]
    if edited:
        namespace.put(stored_secret("db", uri="postgresql://restored/app"))
    assert len(namespace.plan(**STORES).unwanted) == (3 if edited else 0)


def test_a_role_with_a_metadata_url_of_its_own_is_not_held_to_the_secrets():
    pooled = {"name": "LAKESTREAM_METADATA", "value": "postgresql://pooler/app"}
    templates = Namespace().templates(**STORES, gc={"pod": {"env": [pooled]}})
    assert {
        name
        for name, template in templates.items()
        if "LAKESTREAM_METADATA_DIGEST" in variables(template["spec"]["containers"][0])
    } == {"demo-broker", "demo-compactor"}


def test_a_security_context_replaces_the_default_whole_for_its_role():
    spec = STORES | {
        "broker": {"pod": {"securityContext": {}}},
        "compactor": {"pod": {"securityContext": {"runAsUser": 1000680000}}},
    }
    pods = {name: each["spec"] for name, each in Namespace().templates(**spec).items()}
    assert "65532" not in json.dumps(pods["demo-broker"])
    assert pods["demo-compactor"]["securityContext"] == {"runAsUser": 1000680000}
    assert pods["demo-gc"]["securityContext"]["runAsUser"] == 65532


def test_a_new_admin_token_restarts_the_brokers_alone():
    namespace = Namespace()
    before = namespace.templates(**STORES)
    del namespace.objects[Key("Secret", "data", "demo-admin")]
    assert restarted(before, namespace.templates(**STORES)) == {"broker"}


def test_trusted_cas_come_from_secrets_and_config_maps_and_reach_every_role():
    namespace = Namespace()
    namespace.plan(**STORES, security=SECURE)
    pem = values_of(namespace["Secret", "demo-lakestream-ca"])["ca.crt"]
    bundle = stored_secret("bundle") | {"kind": "ConfigMap", "data": {"all": pem.decode()}}
    namespace.put(stored_secret("ca", crt=pem), bundle)
    cas = [
        {"secretKeyRef": {"name": "ca", "key": "crt"}},
        {"configMapKeyRef": {"name": "bundle", "key": "all"}},
    ]
    for template in namespace.templates(**STORES, trustedCAs=cas).values():
        (container,) = template["spec"]["containers"]
        folder = variables(container)["LAKESTREAM_TRUSTED_CAS"]
        (mount,) = (m["name"] for m in container["volumeMounts"] if m["mountPath"] == folder)
        (volume,) = (v for v in template["spec"]["volumes"] if v["name"] == mount)
        assert volume["projected"]["sources"] == [
            {"secret": {"name": "ca", "items": [{"key": "crt", "path": "0.pem"}]}},
            {"configMap": {"name": "bundle", "items": [{"key": "all", "path": "1.pem"}]}},
        ]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (
            {"metadataStore": {"urlSecretRef": {"name": "nope", "key": "uri"}}},
            "spec.metadataStore.urlSecretRef: Secret data/nope does not exist",
        ),
        (
            {"metadataStore": {"urlSecretRef": {"name": "db", "key": "url"}}},
            "spec.metadataStore.urlSecretRef: Secret data/db has no value for url",
        ),
        (
            {"metadataStore": {"urlSecretRef": {"name": "db", "key": "other"}}},
            "spec.metadataStore.urlSecretRef: in Secret data/db, the metadata URL must begin with"
            " postgresql://",
        ),
        (
            {"trustedCAs": [{"secretKeyRef": {"name": "db", "key": "uri"}}]},
            "spec.trustedCAs[0]: uri in Secret data/db holds no PEM certificate",
        ),
        (
            {"security": {"tls": {"secretName": "db"}}},
            "spec.security.tls.secretName: Secret data/db has no value for tls.crt",
        ),
        (
            {"serviceAccount": {"name": "irsa"}},
            "spec.serviceAccount.name: ServiceAccount data/irsa does not exist",
        ),
    ],
)
def test_a_bad_reference_is_named_and_leaves_the_pods_alone(spec, message):
    namespace = Namespace()
    namespace.plan(**STORES, external={})
    plan = namespace.plan(**STORES | spec)
    assert plan.error.message == message
    assert not plan.unwanted
    assert not [body for body in plan.objects if body["kind"] in ("StatefulSet", "Deployment")]


@pytest.mark.parametrize("name", ["demo-admin", "demo-lakestream-ca", "demo-lakestream-tls"])
def test_somebody_elses_secret_is_neither_overwritten_nor_pruned(name):
    namespace = Namespace(stored_secret(name, token="theirs"))
    assert namespace.plan(security=SECURE).error.reason == "NameTaken"
    assert Key("Secret", "data", name) not in namespace.plan().unwanted
    assert values_of(namespace["Secret", name]) == {"token": b"theirs"}


def test_what_is_turned_off_is_pruned():
    namespace = Namespace()
    namespace.plan(security=SECURE, external={}, monitoring={"podMonitor": {"enabled": True}})
    assert {(key.kind, key.name) for key in namespace.plan().unwanted} == {
        ("Secret", "demo-lakestream-ca"),
        ("Secret", "demo-lakestream-tls"),
        ("Service", "demo-external"),
        ("PodMonitor", "demo-lakestream"),
    }


def test_the_pods_run_as_the_annotated_account_or_as_the_one_that_is_named():
    namespace = Namespace(
        {"kind": "ServiceAccount", "metadata": {"name": "mine", "namespace": "data"}}
    )

    def accounts(**account):
        templates = namespace.templates(**STORES, serviceAccount=account).values()
        return {template["spec"]["serviceAccountName"] for template in templates}

    assert accounts(annotations={"role": "lake"}) == {"demo-lakestream"}
    made = namespace["ServiceAccount", "demo-lakestream"]
    assert made["metadata"]["annotations"] == {"role": "lake"}
    assert accounts(name="mine") == {"mine"}


def test_the_pod_monitor_has_its_labels_and_every_roles_port():
    namespace = Namespace()
    monitoring = {"podMonitor": {"enabled": True, "labels": {"release": "prometheus"}}}
    (template,) = namespace.templates(monitoring=monitoring).values()
    monitor = namespace["PodMonitor", "demo-lakestream"]
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    ports = [{"port": each["ports"][-1]["name"]} for each in template["spec"]["containers"]]
    assert monitor["spec"]["podMetricsEndpoints"] == ports


def test_pod_settings_reach_the_pod_but_cannot_change_its_selector():
    pod = {
        "resources": {"limits": {"memory": "512Mi"}},
        "nodeSelector": {"pool": "kafka"},
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"nodeAffinity": {"any": "thing"}},
        "topologySpreadConstraints": [{"topologyKey": "rack"}],
        "priorityClassName": "high",
        "labels": {"team": "data", "app.kubernetes.io/component": "mine"},
        "annotations": {"note": "hello"},
        "env": [{"name": "LAKESTREAM_LOG_FORMAT", "value": "text"}],
        "volumes": [{"name": "extra", "emptyDir": {}}],
        "volumeMounts": [{"name": "extra", "mountPath": "/extra"}],
    }
    spec = STORES | {"broker": {"pod": pod}, "imagePullSecrets": [{"name": "pull"}]}
    template = Namespace().templates(**spec)["demo-broker"]
    (container,) = template["spec"]["containers"]
    for field in ("nodeSelector", "tolerations", "affinity", "topologySpreadConstraints"):
        assert template["spec"][field] == pod[field]
    assert template["spec"]["priorityClassName"] == "high"
    assert template["spec"]["imagePullSecrets"] == [{"name": "pull"}]
    assert template["spec"]["volumes"][-1] == pod["volumes"][0]
    assert container["volumeMounts"][-1] == pod["volumeMounts"][0]
    assert container["resources"] == pod["resources"]
    assert [v for v in container["env"] if v["name"] == "LAKESTREAM_LOG_FORMAT"] == pod["env"]
    assert template["metadata"]["annotations"]["note"] == "hello"
    assert template["metadata"]["labels"]["team"] == "data"
    assert template["metadata"]["labels"]["app.kubernetes.io/component"] == "broker"


def test_only_readiness_depends_on_the_stores_and_brokers_spread_over_zones():
    templates = Namespace().templates(**STORES)
    for template in templates.values():
        (container,) = template["spec"]["containers"]
        paths = {
            name: value["httpGet"]["path"] for name, value in container.items() if "Probe" in name
        }
        assert paths == {
            "startupProbe": "/healthz",
            "livenessProbe": "/healthz",
            "readinessProbe": "/readyz",
        }
    spread = templates["demo-broker"]["spec"]["topologySpreadConstraints"]
    assert spread[0]["topologyKey"] == "topology.kubernetes.io/zone"


def admits(policy, port, namespace, labels=None):
    """Evaluates the policy as a network plugin would. A `namespace` of None is outside."""

    def selects(selector, has):
        return selector.get("matchLabels", {}).items() <= has.items() and all(
            has.get(term["key"]) in term["values"] for term in selector.get("matchExpressions", ())
        )

    def matches(peer):
        return (
            namespace is not None
            and selects(peer["namespaceSelector"], {"kubernetes.io/metadata.name": namespace})
            and selects(peer.get("podSelector", {}), labels or {})
        )

    return any(
        port in [each["port"] for each in rule["ports"]]
        and ("from" not in rule or any(map(matches, rule["from"])))
        for rule in policy["spec"]["ingress"]
    )


@pytest.mark.parametrize(
    ("spec", "stranger", "outside"),
    [
        ({}, {9090}, set()),
        ({"allowedNamespaces": ["*"]}, {8080, 9090, 9092, 9094}, set()),
        ({"external": {"serviceType": "LoadBalancer"}, "security": SECURE}, {9090, 9094}, {9094}),
    ],
)
def test_the_network_policy_admits_tenants_the_operator_scrapes_and_what_is_exposed(
    spec, stranger, outside
):
    namespace = Namespace()
    namespace.plan(**STORES | {"allowedNamespaces": ["shop"]} | spec)
    policy = namespace["NetworkPolicy", "demo-lakestream"]

    def open_to(*peer):
        return {port for port in (8080, 9090, 9092, 9094) if admits(policy, port, *peer)}

    assert open_to("data") == open_to("shop") == {8080, 9090, 9092, 9094}
    assert open_to("system", {"app.kubernetes.io/name": "lakestream-operator"}) == stranger | {8080}
    assert open_to("system") == open_to("other") == stranger
    assert open_to(None) == outside


def test_the_external_service_exposes_the_external_listener_alone():
    namespace = Namespace()
    external = {"serviceType": "NodePort", "nodePort": 30094, "annotations": {"a": "b"}}
    namespace.plan(external=external, security=SECURE)
    service = namespace["Service", "demo-external"]
    assert service["spec"]["type"] == "NodePort"
    assert [(p["port"], p["nodePort"]) for p in service["spec"]["ports"]] == [(9094, 30094)]
    assert service["metadata"]["annotations"] == {"a": "b"}


def user(**spec):
    body = manifests.user("app", "shop", **spec)
    return parse(body)


def test_a_users_password_is_generated_once():
    first = credentials.user_secret(user(), cluster(), {}, None)
    assert credentials.user_secret(user(), cluster(), {key_of(first): first}, None) == first
    assert credentials.user_secret(user(), cluster(), {}, None) != first


def test_a_given_password_loses_its_line_ending_and_stays_text_in_the_jaas_line():
    given = stored_secret("mine", "shop", password='a"b\\c;\r\n')
    subject = user(passwordSecretRef={"name": "mine", "key": "password"})
    values = values_of(credentials.user_secret(subject, cluster(), {key_of(given): given}, None))
    assert values["password"] == b'a"b\\c;'
    assert values["sasl.jaas.config"].endswith(rb'username="shop.app" password="a\"b\\c;";')


def test_a_users_secret_does_not_replace_somebody_elses():
    theirs = stored_secret("app-lakestream", "shop", password="theirs")
    with pytest.raises(SpecRejected, match="does not belong to this StreamUser"):
        credentials.user_secret(user(), cluster(), {key_of(theirs): theirs}, None)


def test_a_catalog_whose_secret_is_unreadable_keeps_its_last_values():
    first = credentials.catalog_secret(cluster(), {"a": {"token": "1"}, "b": {"token": "2"}}, {})
    second = credentials.catalog_secret(cluster(), {"a": None, "c": None}, {key_of(first): first})
    assert values_of(second) == {"a.json": b'{"token": "1"}'}
