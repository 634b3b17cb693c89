"""How a cluster's pods are reached, and by whom."""

from lakestream_operator.plan.workloads.objects import (
    EXTERNAL_PORT,
    HTTP_PORT,
    KAFKA_PORT,
    MANAGER,
    NAME,
    Body,
    Installation,
    child,
    part,
    selector,
    without_empty,
)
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
        if external.annotations:
            body["metadata"]["annotations"] = dict(external.annotations)
        if external.node_port:
            body["spec"]["ports"][0]["nodePort"] = external.node_port
        made.append(body)
    return made


def network_policy(cluster: LakestreamCluster, installation: Installation) -> Body:
    def rule(ports: list[int], *peers: Body) -> Body:
        opened = [{"port": port, "protocol": "TCP"} for port in ports]
        return without_empty({"from": list(peers), "ports": opened})

    allowed = sorted({cluster.metadata.namespace, *cluster.spec.allowed_namespaces})
    among = {"matchExpressions": [{"key": _NAMESPACE_NAME, "operator": "In", "values": allowed}]}
    operator = {
        "namespaceSelector": {"matchLabels": {_NAMESPACE_NAME: installation.namespace}},
        "podSelector": {"matchLabels": {NAME: MANAGER}},
    }
    rules = [
        rule(
            [KAFKA_PORT, EXTERNAL_PORT, HTTP_PORT],
            {"namespaceSelector": {} if "*" in allowed else among},
        ),
        rule([HTTP_PORT], operator),
        rule(list(metrics_ports(cluster).values()), {"namespaceSelector": {}}),
    ]
    if cluster.spec.external.service_type != "ClusterIP":
        rules.append(rule([EXTERNAL_PORT]))
    spec = {
        "podSelector": {"matchLabels": selector(cluster)},
        "policyTypes": ["Ingress"],
        "ingress": rules,
    }
    return child(cluster, part(cluster, "firewall"), spec=spec)


def pod_monitor(cluster: LakestreamCluster) -> Body:
    spec = {
        "selector": {"matchLabels": selector(cluster)},
        "podTargetLabels": list(selector(cluster, "any")),
        "podMetricsEndpoints": [{"port": name} for name in metrics_ports(cluster)],
    }
    body = child(cluster, part(cluster, "monitor"), spec=spec)
    body["metadata"]["labels"] = (
        cluster.spec.monitoring.pod_monitor.labels | body["metadata"]["labels"]
    )
    return body
