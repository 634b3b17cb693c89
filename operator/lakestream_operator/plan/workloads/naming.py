"""The names, labels and ownership of the Kubernetes objects that a cluster is made of.

An object carries none of its owner's labels, so that a GitOps tool does not take it for its own.
"""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lakestream.roles.settings import BrokerSettings
from lakestream_operator.kube.objects import MANAGER, ApiResource, Body
from lakestream_operator.plan.conditions import Condition, Reason, SpecRejected
from lakestream_operator.resources import API_VERSION, GROUP, Key, LakestreamCluster, Resource
from lakestream_operator.resources.parsing import KINDS

Observed = Mapping[Key, Body]  # The live objects that a plan is made against.

MANAGED_BY = "app.kubernetes.io/managed-by"
NAME = "app.kubernetes.io/name"
INSTANCE = "app.kubernetes.io/instance"
COMPONENT = "app.kubernetes.io/component"
INPUTS = f"{GROUP}/inputs"  # Annotates pods with a digest of the Secrets and ConfigMaps they read.

# With label tracking, Argo CD takes an object that has no owner for part of the Application that
# its INSTANCE label names, and prunes it. A volume has no owner, nor has an orphaned Secret.
NEVER_PRUNED = {
    "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
    "argocd.argoproj.io/compare-options": "IgnoreExtraneous",
}

KAFKA_PORT = BrokerSettings.kafka_port
EXTERNAL_PORT = 9094
HTTP_PORT = BrokerSettings.http_port

# The apiVersion and plural of each kind that the operator reads or writes.
APIS = {
    "ConfigMap": ApiResource("v1", "configmaps"),
    "Deployment": ApiResource("apps/v1", "deployments"),
    "Event": ApiResource("v1", "events"),
    "Lease": ApiResource("coordination.k8s.io/v1", "leases"),
    "NetworkPolicy": ApiResource("networking.k8s.io/v1", "networkpolicies"),
    "Node": ApiResource("v1", "nodes"),
    "PersistentVolumeClaim": ApiResource("v1", "persistentvolumeclaims"),
    "Pod": ApiResource("v1", "pods"),
    "PodDisruptionBudget": ApiResource("policy/v1", "poddisruptionbudgets"),
    "PodMonitor": ApiResource("monitoring.coreos.com/v1", "podmonitors"),
    "Secret": ApiResource("v1", "secrets"),
    "Service": ApiResource("v1", "services"),
    "ServiceAccount": ApiResource("v1", "serviceaccounts"),
    "StatefulSet": ApiResource("apps/v1", "statefulsets"),
    **{kind: ApiResource(API_VERSION, model.plural) for kind, model in KINDS.items()},
}

# The objects that a cluster may own: the kind of each, and the suffix of its name.
PARTS = {
    "token": ("Secret", "admin"),
    "authority": ("Secret", "lakestream-ca"),
    "certificate": ("Secret", "lakestream-tls"),
    "catalogs": ("Secret", "catalogs"),
    "mirrors": ("Secret", "mirrors"),
    "account": ("ServiceAccount", "lakestream"),
    "volume": ("PersistentVolumeClaim", "data"),
    "bootstrap": ("Service", "kafka"),
    "peers": ("Service", "broker"),
    "external": ("Service", "external"),
    "network-policy": ("NetworkPolicy", "lakestream"),
    "disruption-budget": ("PodDisruptionBudget", "broker"),
    "broker": ("StatefulSet", "broker"),
    "compactor": ("Deployment", "compactor"),
    "gc": ("Deployment", "gc"),
    "monitor": ("PodMonitor", "lakestream"),
}


@dataclass(frozen=True, slots=True)
class Installation:
    """The operator's own namespace, and the image for clusters that name none."""

    image: str | None
    namespace: str


def part(cluster: LakestreamCluster, name: str) -> Key:
    """The key of the cluster's object that `PARTS` calls `name`."""
    kind, suffix = PARTS[name]
    return Key(kind, cluster.metadata.namespace, f"{cluster.metadata.name}-{suffix}")


def key_of(body: Body) -> Key:
    return Key(body["kind"], body["metadata"].get("namespace", ""), body["metadata"]["name"])


def host_of(service: Key) -> str:
    return f"{service.name}.{service.namespace}.svc"


def bootstrap_servers(cluster: LakestreamCluster) -> str:
    return f"{host_of(part(cluster, 'bootstrap'))}:{KAFKA_PORT}"


def http_url(cluster: LakestreamCluster) -> str:
    scheme = "https" if cluster.spec.security.tls else "http"
    return f"{scheme}://{host_of(part(cluster, 'bootstrap'))}:{HTTP_PORT}"


def selector(owner: Resource, component: str | None = None) -> dict[str, str]:
    labels = {NAME: "lakestream", INSTANCE: owner.cluster_key.name}
    return labels | ({COMPONENT: component} if component else {})


def child(owner: Resource, key: Key, component: str | None = None, **content: Any) -> Body:
    """A new object, which Kubernetes deletes together with its owner."""
    reference = {
        "apiVersion": API_VERSION,
        "kind": owner.kind,
        "name": owner.metadata.name,
        "uid": owner.metadata.uid,
        "controller": True,
    }
    metadata = {
        "name": key.name,
        "namespace": key.namespace,
        "labels": selector(owner, component) | {MANAGED_BY: MANAGER},
        "ownerReferences": [reference],
    }
    version = APIS[key.kind].api_version
    return {"apiVersion": version, "kind": key.kind, "metadata": metadata, **content}


def annotated(body: Body, annotations: Mapping[str, str]) -> Body:
    merged = body["metadata"].get("annotations", {}) | dict(annotations)
    return body | {"metadata": body["metadata"] | without_empty({"annotations": merged})}


def has_ended(pod: Body) -> bool:
    """Whether the pod has stopped for good. An evicted one lingers beside its replacement."""
    return pod.get("status", {}).get("phase") in ("Failed", "Succeeded")


def is_owned(live: Body, owner: Resource) -> bool:
    """Compares names, not uids, so that a recreated or restored resource adopts what it left."""
    for reference in live["metadata"].get("ownerReferences", ()):
        if reference.get("controller"):
            theirs = reference["apiVersion"], reference["kind"], reference["name"]
            return theirs == (API_VERSION, owner.kind, owner.metadata.name)
    labels = live["metadata"].get("labels", {})
    return bool(
        labels.get(MANAGED_BY) == MANAGER and labels.get(INSTANCE) == owner.cluster_key.name
    )


def owned(observed: Observed, key: Key, owner: Resource) -> Body | None:
    """The live object, if any. Raises for somebody else's, which is never read or overwritten."""
    live = observed.get(key)
    if live is not None and not is_owned(live, owner):
        message = f"{key} exists and does not belong to this {owner.kind}"
        advice = "delete it, or use another name"
        raise SpecRejected(Condition(Reason.NAME_TAKEN, f"{message}; {advice}"))
    return live


def values_of(live: Body | None) -> dict[str, bytes]:
    """The data of a Secret or a ConfigMap."""
    if live is None:
        return {}
    is_secret = live["kind"] == "Secret"
    encoded = live.get("data" if is_secret else "binaryData") or {}
    plain = {} if is_secret else live.get("data") or {}
    decoded = {name: base64.b64decode(value or "") for name, value in encoded.items()}
    return decoded | {name: text.encode() for name, text in plain.items()}


def required_values(observed: Observed, key: Key, field: str, *names: str) -> dict[str, bytes]:
    """The named values, or all, of the Secret or ConfigMap that `field` refers to."""
    reason = Reason.SECRET_NOT_FOUND if key.kind == "Secret" else Reason.CONFIG_MAP_NOT_FOUND
    if key not in observed:
        raise SpecRejected(Condition(reason, f"{field}: {key} does not exist"))
    values = values_of(observed[key])
    for name in names:
        if not values.get(name):
            raise SpecRejected(Condition(reason, f"{field}: {key} has no value for {name}"))
    return {name: values[name] for name in names} if names else values


def secret(
    owner: Resource, key: Key, values: Mapping[str, bytes], component: str | None = None
) -> Body:
    data = {name: base64.b64encode(value).decode() for name, value in values.items()}
    return annotated(child(owner, key, component, data=data), NEVER_PRUNED)


def without_empty(body: Mapping[str, Any]) -> Body:
    """Drops empty fields, as the API server does, so that they do not look like a difference."""
    return {name: value for name, value in body.items() if value not in (None, "", [], {})}
