"""Builds the pod template of each role.

A template holds only what its pods read at start: no replica count and no operator version, so
nothing else restarts them. Secret values reach a pod by reference; the template has their digest.
"""

import hashlib
import hmac
from collections.abc import Iterator
from typing import Any, NamedTuple

from lakestream.roles.settings import ProcessSettings
from lakestream_operator.kube.objects import MANAGER, Body
from lakestream_operator.plan.conditions import Condition, Reason, SpecRejected
from lakestream_operator.plan.workloads import certificates, naming, stores
from lakestream_operator.plan.workloads.credentials import tls_key
from lakestream_operator.plan.workloads.naming import Observed, part, selector, without_empty
from lakestream_operator.resources import Key, LakestreamCluster
from lakestream_operator.resources.cluster import Pod

ROLES = ("broker", "compactor", "gc")
MIRROR_ROLE = "mirror"  # It runs only in a cluster that has StreamMirrors.
MIRRORS_VOLUME = "lakestream-mirrors"
BROKER_PORTS = {
    "kafka": naming.KAFKA_PORT,
    "external": naming.EXTERNAL_PORT,
    "http": naming.HTTP_PORT,
}
ZONE_LABEL = "topology.kubernetes.io/zone"
ZONE = "lakestream.io/zone"

_USER = 65532
_AS_USER = {
    "runAsNonRoot": True,
    "runAsUser": _USER,
    "runAsGroup": _USER,
    "fsGroup": _USER,
    "fsGroupChangePolicy": "OnRootMismatch",
    "seccompProfile": {"type": "RuntimeDefault"},
}
_FILES = "/etc/lakestream"
_REQUESTS = {
    "broker": {"cpu": "100m", "memory": "256Mi"},
    "compactor": {"cpu": "100m", "memory": "256Mi"},
    "gc": {"cpu": "20m", "memory": "128Mi"},
    MIRROR_ROLE: {"cpu": "100m", "memory": "256Mi"},
}
_METRICS = {"metrics": ProcessSettings.metrics_port}
_EMBEDDED_METRICS = _METRICS | {"metrics-compact": 9091, "metrics-gc": 9093}
_RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}
# A pod cannot read its node's labels, so the operator copies the zone onto it. The wait is
# bounded: with the operator down, a broker starts without a zone.
_AWAIT_ZONE = (
    f"for _ in $(seq 100); do grep -q '^{ZONE}=' /pod/annotations && break; sleep 0.2; done"
)


class ConfigSource(NamedTuple):
    """A Secret or ConfigMap that a process reads once, at its start."""

    field: str
    key: Key
    names: tuple[str, ...] = ()  # The values that are read. Empty means all.
    optional: bool = False


def metrics_ports(cluster: LakestreamCluster, mirroring: bool) -> dict[str, int]:
    if not cluster.is_embedded:
        return _METRICS
    return _EMBEDDED_METRICS | ({"metrics-mirror": 9095} if mirroring else {})


def roles_in(cluster: LakestreamCluster, component: str, mirroring: bool) -> tuple[str, ...]:
    if not cluster.is_embedded:
        return (component,)
    return (*ROLES, MIRROR_ROLE) if mirroring else ROLES


def config_sources(cluster: LakestreamCluster, role: str) -> Iterator[ConfigSource]:
    spec = cluster.spec

    def named(name: str, kind: str = "Secret") -> Key:
        return Key(kind, cluster.metadata.namespace, name)

    if spec.metadata_store:
        url = spec.metadata_store.url_secret_ref
        yield ConfigSource("spec.metadataStore.urlSecretRef", named(url.name), (url.key,))
    if spec.object_store and (ref := spec.object_store.credentials_secret_ref):
        yield ConfigSource("spec.objectStore.credentialsSecretRef", named(ref.name))
    if role != "gc" and spec.schema_registry and spec.schema_registry.credentials_secret_ref:
        login = named(spec.schema_registry.credentials_secret_ref.name)
        yield ConfigSource(
            "spec.schemaRegistry.credentialsSecretRef", login, ("username", "password")
        )
    if role == "broker":
        yield ConfigSource("the admin token", part(cluster, "token"), ("token",))
    yield from _trusted_cas(cluster)
    for index, variable in enumerate(_settings(cluster, role).env):
        for source, kind in (("secretKeyRef", "Secret"), ("configMapKeyRef", "ConfigMap")):
            match variable.get("valueFrom"):
                case dict() as origin if isinstance(chosen := origin.get(source), dict):
                    key, name = named(str(chosen.get("name")), kind), str(chosen.get("key"))
                    yield ConfigSource(f"spec.{role}.pod.env[{index}]", key, (name,), optional=True)


def live_files(cluster: LakestreamCluster, component: str) -> list[Key]:
    """The mounted Secrets that a pod reads again while it runs."""
    roles, certificate = roles_in(cluster, component, mirroring=True), tls_key(cluster)
    files = [certificate] if certificate and "broker" in roles else []
    files += [part(cluster, "mirrors")] if MIRROR_ROLE in roles else []
    return files + ([part(cluster, "catalogs")] if "compactor" in roles else [])


def storage_of(workload: Body) -> str | None:
    """The storage URL that a workload's pods are given."""
    variables = workload["spec"]["template"]["spec"]["containers"][0].get("env", ())
    return next((v.get("value") for v in variables if v["name"] == "LAKESTREAM_STORAGE"), None)


def pod_template(
    cluster: LakestreamCluster,
    component: str,
    image: str,
    observed: Observed,
    mirroring: bool = False,
) -> Body:
    """With `mirroring`, an embedded cluster's pod also runs the mirrors."""
    roles, settings = roles_in(cluster, component, mirroring), _settings(cluster, component)
    context, database = settings.security_context, stores.database_of(cluster, observed)
    spread = {
        "maxSkew": 1,
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": selector(cluster, component)},
    }
    by_default = [spread | {"topologyKey": key} for key in (ZONE_LABEL, "kubernetes.io/hostname")]
    spec = {
        "serviceAccountName": cluster.spec.service_account.name or part(cluster, "account").name,
        "automountServiceAccountToken": False,
        # A Service's variables would collide with LAKESTREAM_*.
        "enableServiceLinks": False,
        "securityContext": _AS_USER if context is None else context,
        "imagePullSecrets": [{"name": ref.name} for ref in cluster.spec.image_pull_secrets],
        "initContainers": [_zone_container(image)] if _has_zone(cluster, component) else [],
        "containers": [_container(cluster, role, image, database) for role in roles],
        "volumes": _by("name", [v for role in roles for v in _volumes(cluster, role)]),
        "nodeSelector": dict(settings.node_selector),
        "tolerations": list(settings.tolerations),
        "affinity": settings.affinity,
        "topologySpreadConstraints": list(settings.topology_spread_constraints) or by_default,
        "priorityClassName": settings.priority_class_name,
    }
    inputs = [each for role in roles for each in config_sources(cluster, role)]
    metadata = {
        "labels": settings.labels | selector(cluster, component) | {naming.MANAGED_BY: MANAGER},
        "annotations": {"kubectl.kubernetes.io/default-container": component}
        | settings.annotations
        | {naming.INPUTS: _digest(cluster, inputs, observed)}
        | stores.stamp(cluster, database),
    }
    return {"metadata": metadata, "spec": without_empty(spec)}


def _settings(cluster: LakestreamCluster, role: str) -> Pod:
    settings: Pod = getattr(cluster.spec, "compactor" if role == MIRROR_ROLE else role).pod
    return settings


def _has_zone(cluster: LakestreamCluster, role: str) -> bool:
    return role == "broker" and not cluster.is_embedded


def _trusted_cas(cluster: LakestreamCluster) -> Iterator[ConfigSource]:
    for index, ca in enumerate(cluster.spec.trusted_cas):
        for kind, ref in (("Secret", ca.secret_key_ref), ("ConfigMap", ca.config_map_key_ref)):
            if ref:
                key = Key(kind, cluster.metadata.namespace, ref.name)
                yield ConfigSource(f"spec.trustedCAs[{index}]", key, (ref.key,))


def _digest(cluster: LakestreamCluster, inputs: list[ConfigSource], observed: Observed) -> str:
    """A digest of what the pods read at their start, so that a change of it replaces them.

    It is keyed by each Secret's uid, so that a reader of pods cannot test guesses of a password.
    """
    # A cloud identity is injected when a pod is created, so a new one needs new pods.
    identity = sorted(cluster.spec.service_account.annotations.items())
    digest = hashlib.sha256(repr(identity).encode()).digest()
    for field, key, names, optional in inputs:
        if optional:
            values = {name: naming.values_of(observed.get(key)).get(name, b"") for name in names}
        else:
            values = naming.required_values(observed, key, field, *names)
        # The token is random, and has no uid until it is written.
        salted = key in observed and key != part(cluster, "token")
        salt = observed[key]["metadata"]["uid"].encode() if salted else b""
        digest = hmac.digest(salt, digest + repr(sorted(values.items())).encode(), "sha256")
    for field, key, (name,), _ in _trusted_cas(cluster):
        try:
            certificates.normalised(naming.values_of(observed[key]), name)
        except ValueError:
            message = f"{field}: {name} in {key} holds no PEM certificate"
            raise SpecRejected(Condition(Reason.INVALID_CERTIFICATE, message)) from None
    return digest.hex()[:32]


def _container(cluster: LakestreamCluster, role: str, image: str, database: str | None) -> Body:
    settings, store = _settings(cluster, role), cluster.spec.object_store
    named = list(metrics_ports(cluster, mirroring=True).items())
    metrics, metrics_port = named[roles_in(cluster, role, mirroring=True).index(role)]
    ports = (BROKER_PORTS if role == "broker" else {}) | {metrics: metrics_port}
    environment = _environment(cluster, role, metrics_port)
    if all(variable.get("name") != "LAKESTREAM_METADATA" for variable in settings.env):
        environment["LAKESTREAM_METADATA_DIGEST"] = database
    variables = [
        {"name": name, **({"valueFrom": value} if isinstance(value, dict) else {"value": value})}
        for name, value in without_empty(environment).items()
    ]
    mounts = [{"name": name, "mountPath": path} for name, path, _ in _storage(cluster, role)]
    credentials = store and store.credentials_secret_ref

    def probe(path: str, period: int, failures: int) -> Body:
        return {
            "httpGet": {"path": path, "port": metrics},
            "periodSeconds": period,
            "timeoutSeconds": 5,
            "failureThreshold": failures,
        }

    container = {
        "name": role,
        "image": image,
        "args": [role],
        "env": _by("name", [*variables, *settings.env]),
        "envFrom": [{"secretRef": {"name": credentials.name}}] if credentials else [],
        "ports": [{"name": n, "containerPort": p, "protocol": "TCP"} for n, p in ports.items()],
        "resources": settings.resources or {"requests": _REQUESTS[role]},
        # Only readiness depends on the stores: restarting a pod does not mend an outage.
        "startupProbe": probe("/healthz", 1, 300),
        "livenessProbe": probe("/healthz", 10, 6),
        "readinessProbe": probe("/readyz", 2, 5),
        "securityContext": _RESTRICTED,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": _by("mountPath", [*mounts, *settings.volume_mounts]),
    }
    return without_empty(container)


def _environment(cluster: LakestreamCluster, role: str, metrics_port: int) -> dict[str, Any]:
    spec, store, registry = cluster.spec, cluster.spec.object_store, cluster.spec.schema_registry
    own: dict[str, Any] = {
        "HOST": "0.0.0.0",
        "METRICS_PORT": str(metrics_port),
        "LOG_FORMAT": "json",
        "TRUSTED_CAS": f"{_FILES}/trusted-cas" if spec.trusted_cas else None,
        "METADATA": "sqlite:////data/metadata.db",
        "STORAGE": "file:///data/objects",
    }
    provider = {}
    if store and spec.metadata_store:
        url = spec.metadata_store.url_secret_ref
        own |= {"METADATA": _from_secret(url.name, url.key), "STORAGE": store.url}
        own |= {"OWNER": str(cluster.key), "OWNER_UID": cluster.metadata.uid}
        own["TAKE_OVER_FROM"] = spec.take_over_from
        provider = _provider_variables(store.url, store.endpoint, store.region)
    if registry and role != "gc":
        own["SCHEMA_REGISTRY_URL"] = registry.url
        if login := registry.credentials_secret_ref:
            own["SCHEMA_REGISTRY_USERNAME"] = _from_secret(login.name, "username")
            own["SCHEMA_REGISTRY_PASSWORD"] = _from_secret(login.name, "password")
    if role == "broker":
        own |= _broker_variables(cluster)
    elif role == "compactor":
        own |= {"INTERVAL": spec.compactor.interval, "CATALOG_SECRETS": f"{_FILES}/catalogs"}
    elif role == MIRROR_ROLE:
        own |= {"INTERVAL": spec.compactor.interval, "MIRROR_SECRETS": f"{_FILES}/mirrors"}
    else:
        own |= {"INTERVAL": spec.gc.interval, "GRACE_PERIOD": spec.gc.grace_period}
        own["RECOVER"] = spec.recover
    return {f"LAKESTREAM_{name}": value for name, value in own.items()} | provider


def _provider_variables(url: str, endpoint: str | None, region: str | None) -> dict[str, Any]:
    if url.startswith("gs:"):
        return {"GOOGLE_BASE_URL": endpoint}
    if url.startswith("az:"):
        return {"AZURE_STORAGE_ENDPOINT": endpoint}
    # Plain AWS_ENDPOINT_URL would send Glue and STS to the object store too.
    return {"AWS_ENDPOINT_URL_S3": endpoint, "AWS_REGION": region, "AWS_DEFAULT_REGION": region}


def _broker_variables(cluster: LakestreamCluster) -> dict[str, Any]:
    spec, store = cluster.spec, cluster.spec.object_store
    name = f"$(LAKESTREAM_ID).{naming.host_of(part(cluster, 'peers'))}"
    zone = _from_field(f"metadata.annotations['{ZONE}']")
    return {
        "ID": _from_field("metadata.name"),
        "ZONE": zone if _has_zone(cluster, "broker") else None,
        "ADVERTISED_HOST": name,
        "EXTERNAL_PORT": str(naming.EXTERNAL_PORT),
        "EXTERNAL_ADDRESS": spec.external.advertised_address,
        "EXTERNAL_STORAGE_ENDPOINT": store and store.external_endpoint,
        "FLUSH_INTERVAL": spec.broker.flush_interval,
        "FLUSH_SIZE": spec.broker.flush_size,
        "INLINE_RATE": spec.broker.inline_rate,
        "ADMIN_TOKEN": _from_secret(part(cluster, "token").name, "token"),
        "TLS_DIR": f"{_FILES}/tls" if spec.security.tls else None,
        "AUTHENTICATION": spec.security.authentication,
    }


def _storage(cluster: LakestreamCluster, role: str) -> Iterator[tuple[str, str, Body]]:
    """The name, mount path and source of each of a role's volumes."""
    yield "lakestream-tmp", "/tmp", {"emptyDir": {}}
    if cluster.is_embedded:
        claim = {"claimName": part(cluster, "volume").name}
        yield "lakestream-data", "/data", {"persistentVolumeClaim": claim}
    if role == "broker" and (certificate := tls_key(cluster)):
        yield "lakestream-tls", f"{_FILES}/tls", {"secret": {"secretName": certificate.name}}
    if role == "compactor":
        catalogs = {"secretName": part(cluster, "catalogs").name, "optional": True}
        yield "lakestream-catalogs", f"{_FILES}/catalogs", {"secret": catalogs}
    if role == MIRROR_ROLE:
        mirrors = {"secretName": part(cluster, "mirrors").name, "optional": True}
        yield MIRRORS_VOLUME, f"{_FILES}/mirrors", {"secret": mirrors}
    sources = []
    for index, (_, key, (name,), _) in enumerate(_trusted_cas(cluster)):
        source = {"name": key.name, "items": [{"key": name, "path": f"{index}.pem"}]}
        sources.append({"secret" if key.kind == "Secret" else "configMap": source})
    if sources:
        yield "lakestream-cas", f"{_FILES}/trusted-cas", {"projected": {"sources": sources}}


def _volumes(cluster: LakestreamCluster, role: str) -> list[Body]:
    volumes = [{"name": name, **source} for name, _, source in _storage(cluster, role)]
    if _has_zone(cluster, role):
        annotations = {"path": "annotations", **_from_field("metadata.annotations")}
        volumes.append({"name": "lakestream-pod", "downwardAPI": {"items": [annotations]}})
    return [*volumes, *_settings(cluster, role).volumes]


def _zone_container(image: str) -> Body:
    return {
        "name": "await-zone",
        "image": image,
        "command": ["sh", "-c", _AWAIT_ZONE],
        "resources": {
            "requests": {"cpu": "10m", "memory": "32Mi"},
            "limits": {"cpu": "200m", "memory": "32Mi"},
        },
        "securityContext": _RESTRICTED,
        "volumeMounts": [{"name": "lakestream-pod", "mountPath": "/pod"}],
    }


def _from_secret(name: str, key: str) -> Body:
    return {"secretKeyRef": {"name": name, "key": key}}


def _from_field(path: str) -> Body:
    return {"fieldRef": {"apiVersion": "v1", "fieldPath": path}}


def _by(field: str, items: list[Body]) -> list[Body]:
    """Keeps the last item for each value of `field`, so a user's entry replaces the operator's."""
    return list({str(item.get(field)): item for item in items}.values())
