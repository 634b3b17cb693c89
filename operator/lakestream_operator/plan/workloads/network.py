"""Plans how a cluster's pods are reached, and by whom: Services, NetworkPolicy and PodMonitor."""

from lakestream_operator.kube.objects import MANAGER, Body
from lakestream_operator.plan.conditions import Condition, Reason
from lakestream_operator.plan.workloads import naming
from lakestream_operator.plan.workloads.naming import Observed, child, part, selector
from lakestream_operator.plan.workloads.pods import BROKER_PORTS, metrics_ports
from lakestream_operator.resources import LakestreamCluster

_NAMESPACE_NAME = "kubernetes.io/metadata.name"


def services(cluster: LakestreamCluster) -> list[Body]:
    def service(name: str, ports: list[str], **spec: object) -> Body:
        spec["selector"] = selector(cluster, "broker")
        spec["ports"] = [
            {"name": port, "port": BROKER_PORTS[port], "targetPort": port, "protocol": "TCP"}
            for port in ports
        ]
        return child(cluster, part(cluster, name), "broker", spec=spec)

    made = [
        service("bootstrap", list(BROKER_PORTS), type="ClusterIP"),
        # A broker's name resolves from its start, so that no resolver caches its absence.
        service("peers", ["kafka"], clusterIP="None", publishNotReadyAddresses=True),
    ]
    if "external" in cluster.spec.model_fields_set:
        external = cluster.spec.external
        body = service("external", ["external"], type=external.service_type)
        if external.node_port:
            body["spec"]["ports"][0]["nodePort"] = external.node_port
        made.append(naming.annotated(body, external.annotations))
    return made


def with_address(cluster: LakestreamCluster, observed: Observed) -> LakestreamCluster:
    """The cluster as if it declared its LoadBalancer's address, where it declares none."""
    service = observed.get(part(cluster, "external"))
    is_wanted = _lacks_address(cluster, "LoadBalancer")
    if not (is_wanted and service and naming.is_owned(service, cluster)):
        return cluster
    for ingress in service.get("status", {}).get("loadBalancer", {}).get("ingress", ()):
        if host := ingress.get("hostname") or ingress.get("ip"):
            host = f"[{host}]" if ":" in host else host
            address = f"{host}:{naming.EXTERNAL_PORT}"
            external = cluster.spec.external.model_copy(update={"advertised_address": address})
            return cluster.with_spec(external=external)
    return cluster


def missing_address(cluster: LakestreamCluster) -> Condition | None:
    """Refuses a NodePort without an address: no object says under which one clients reach it."""
    if not _lacks_address(cluster, "NodePort"):
        return None
    port = cluster.spec.external.node_port or "PORT"
    message = (
        "a NodePort needs advertisedAddress, or its clients are sent on to localhost: give the"
        f" address under which they reach the nodes, as in nodes.example.com:{port}"
    )
    return Condition.at(Reason.INVALID_SPEC, ("spec", "external"), message)


def pending_address(cluster: LakestreamCluster) -> Condition | None:
    """Says that a LoadBalancer has no address yet. Pass the result of `with_address`."""
    if not _lacks_address(cluster, "LoadBalancer"):
        return None
    message = (
        f"{part(cluster, 'external')} has no address yet; if that lasts, see its Events, or set"
        " spec.external.advertisedAddress"
    )
    return Condition(Reason.ADDRESS_PENDING, message)


def external_address(cluster: LakestreamCluster) -> str | None:
    """What a NodePort or a LoadBalancer advertises, once that is known."""
    external = cluster.spec.external
    is_known = external.service_type != "ClusterIP" and _has_address(cluster)
    return external.advertised_address if is_known else None


def _has_address(cluster: LakestreamCluster) -> bool:
    return "advertised_address" in cluster.spec.external.model_fields_set


def _lacks_address(cluster: LakestreamCluster, service_type: str) -> bool:
    return cluster.spec.external.service_type == service_type and not _has_address(cluster)


def network_policy(
    cluster: LakestreamCluster, installation: naming.Installation, mirroring: bool
) -> Body:
    def rule(ports: list[int], *peers: Body) -> Body:
        opened = [{"port": port, "protocol": "TCP"} for port in ports]
        return naming.without_empty({"from": list(peers), "ports": opened})

    allowed = sorted({cluster.metadata.namespace, *cluster.spec.allowed_namespaces})
    among = {"matchExpressions": [{"key": _NAMESPACE_NAME, "operator": "In", "values": allowed}]}
    operator = {
        "namespaceSelector": {"matchLabels": {_NAMESPACE_NAME: installation.namespace}},
        "podSelector": {"matchLabels": {naming.NAME: MANAGER}},
    }
    rules = [
        rule(list(BROKER_PORTS.values()), {"namespaceSelector": {} if "*" in allowed else among}),
        rule([naming.HTTP_PORT], operator),
        rule(list(metrics_ports(cluster, mirroring).values()), {"namespaceSelector": {}}),
    ]
    if cluster.spec.external.service_type != "ClusterIP":
        rules.append(rule([naming.EXTERNAL_PORT]))
    spec = {
        "podSelector": {"matchLabels": selector(cluster)},
        "policyTypes": ["Ingress"],
        "ingress": rules,
    }
    return child(cluster, part(cluster, "network-policy"), spec=spec)


def pod_monitor(cluster: LakestreamCluster, mirroring: bool = False) -> Body:
    spec = {
        "selector": {"matchLabels": selector(cluster)},
        "podTargetLabels": list(selector(cluster, "any")),
        "podMetricsEndpoints": [{"port": name} for name in metrics_ports(cluster, mirroring)],
    }
    body = child(cluster, part(cluster, "monitor"), spec=spec)
    metadata = body["metadata"]
    metadata["labels"] = cluster.spec.monitoring.pod_monitor.labels | metadata["labels"]
    return body
