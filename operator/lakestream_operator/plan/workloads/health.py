"""Reads a cluster's health and its status fields from its workloads and pods."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from lakestream.api.admin import Report
from lakestream.api.overview import JournalStatus
from lakestream.roles.recovery_state import RecoveryState
from lakestream_operator.kube.objects import Body
from lakestream_operator.plan.conditions import Condition, Health, Reason, timestamp
from lakestream_operator.plan.workloads import naming
from lakestream_operator.plan.workloads.naming import Observed, part
from lakestream_operator.plan.workloads.network import external_address
from lakestream_operator.plan.workloads.planner import components
from lakestream_operator.plan.workloads.pods import storage_of
from lakestream_operator.plan.workloads.recovery import recovery_condition
from lakestream_operator.resources import LakestreamCluster

_IMAGE_FAULTS = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}
_START_FAULTS = {"CreateContainerConfigError", "CreateContainerError", "RunContainerError"}


def pods_condition(
    cluster: LakestreamCluster,
    observed: Observed,
    pods: Sequence[Body],
    unready_reasons: Mapping[tuple[str, str], str],
) -> Condition | None:
    """Why the pods are not all up to date and ready, or None when they are.

    `unready_reasons` has what the containers of `unready_containers` said on /readyz.
    """
    wanted = components(cluster)
    if not wanted["broker"]:
        return Condition(Reason.SCALED_TO_ZERO, "spec.broker.replicas is 0")
    if recovery := recovery_condition(
        cluster, unready_reasons.values(), _gc_fault(pods, unready_reasons)
    ):
        return recovery
    for pod in _staying(pods):
        for reason, message in _faults(pod, unready_reasons):
            return Condition(reason, message)
    rollouts = (_rollout(name, observed.get(part(cluster, name))) for name in wanted)
    progress = "; ".join(filter(None, rollouts))
    return Condition(Reason.ROLLING_OUT, progress) if progress else None


def workload_condition(
    component: str,
    workload: Body | None,
    pods: Sequence[Body],
    unready_reasons: Mapping[tuple[str, str], str],
) -> Condition | None:
    """Why the pods of one workload are not all up to date and ready, or None when they are."""
    for pod in _staying(pods):
        for reason, message in _faults(pod, unready_reasons):
            return Condition(reason, message)
    progress = _rollout(component, workload)
    return Condition(Reason.ROLLING_OUT, progress) if progress else None


def unready_containers(pods: Sequence[Body]) -> Iterator[tuple[str, str, str, int]]:
    """The pod, container, address and metrics port of each one that runs but is not ready."""
    for pod in _staying(pods):
        status = pod.get("status", {})
        ports = {
            container["name"]: port["containerPort"]
            for container in pod["spec"]["containers"]
            for port in container.get("ports", ())
            if port.get("name", "").startswith("metrics")
        }
        for container in status.get("containerStatuses", ()):
            name = container["name"]
            waiting = "running" in container.get("state", {}) and not container["ready"]
            if waiting and name in ports and status.get("podIP"):
                yield pod["metadata"]["name"], name, status["podIP"], ports[name]


def brokers_ready(cluster: LakestreamCluster, observed: Observed) -> int:
    return int(_broker_status(cluster, observed).get("readyReplicas", 0))


def cluster_details(
    cluster: LakestreamCluster, observed: Observed, report: Report | None, before: Body
) -> dict[str, Any]:
    """The cluster's status fields. Some keep their value from `before` while `report` is None."""
    url, registry = naming.http_url(cluster), cluster.spec.schema_registry
    details = {
        "bootstrapServers": naming.bootstrap_servers(cluster),
        "externalAddress": external_address(cluster),
        "schemaRegistryUrl": registry.url if registry else f"{url}/registry",
        "icebergUrl": f"{url}/iceberg",
        "replicas": _broker_status(cluster, observed).get("replicas", 0),
        "readyReplicas": brokers_ready(cluster, observed),
        "selector": f"{naming.INSTANCE}={cluster.metadata.name},{naming.COMPONENT}=broker",
        "version": report.release if report else before.get("version"),
        "holdsData": _holds_data(cluster, observed, report, before.get("holdsData")),
    }
    return {name: value for name, value in details.items() if value is not None}


def journal_details(journal: JournalStatus | None, before: Body) -> dict[str, Any]:
    """The status field `journal`. While the brokers do not answer, only its times are kept."""
    if journal is None:
        fields = {k: v for k, v in before.get("journal", {}).items() if k.endswith("Time")}
    else:
        times = {
            "lastCutTime": journal.last_cut_ms,
            "lastCheckpointTime": journal.last_checkpoint_ms,
        }
        fields = {
            k: timestamp(datetime.fromtimestamp(v / 1000, UTC)) for k, v in times.items() if v
        }
        fields |= {"lagSeconds": journal.lag_seconds, "message": journal.message}
    return naming.without_empty({"journal": naming.without_empty(fields)})


def with_scale_note(condition: Condition, cluster: LakestreamCluster) -> Condition:
    """Says on an embedded cluster that its second replica is ignored.

    The API server refuses more than 2 brokers, but cannot tell 2 from the default that it stores.
    """
    ignored = cluster.is_embedded and cluster.spec.broker.replicas > 1
    if ignored and condition.health is Health.READY:
        note = "An embedded cluster is one pod and cannot be scaled"
        return replace(condition, message=f"{condition.message}. {note}")
    return condition


def _holds_data(
    cluster: LakestreamCluster, observed: Observed, report: Report | None, before: bool | None
) -> bool | None:
    store, brokers = cluster.spec.object_store, observed.get(part(cluster, "broker"))
    # holdsData locks the URL, so brokers that are still on an earlier URL must not set it.
    if before or not (report and store and brokers) or storage_of(brokers) != store.url:
        return before
    return any(progress.appended for progress in report.progress.values())


def _broker_status(cluster: LakestreamCluster, observed: Observed) -> Body:
    status: Body = observed.get(part(cluster, "broker"), {}).get("status", {})
    return status


def _staying(pods: Sequence[Body]) -> list[Body]:
    kept = (pod for pod in pods if "deletionTimestamp" not in pod["metadata"])
    staying = (pod for pod in kept if not naming.has_ended(pod))
    return sorted(staying, key=lambda pod: pod["metadata"]["name"])


def _rollout(component: str, workload: Body | None) -> str | None:
    status = (workload or {}).get("status", {})
    for condition in status.get("conditions", ()):
        if (condition["type"], condition["status"]) == ("ReplicaFailure", "True"):
            return f"{component} pods cannot be created: {condition.get('message')}"
    if not workload or status.get("observedGeneration", 0) < workload["metadata"]["generation"]:
        return f"{component} pods are about to be updated"
    wanted = workload["spec"]["replicas"]
    existing, updated, ready = (
        status.get(name, 0) for name in ("replicas", "updatedReplicas", "readyReplicas")
    )
    if wanted and not existing:
        return (
            f"no {component} pod exists yet; if that lasts, see kubectl describe "
            f"{workload['kind'].lower()} {workload['metadata']['name']}"
        )
    if existing == updated == ready == wanted:
        return None
    return f"{component} pods: {wanted} wanted, {updated} up to date, {ready} of {existing} ready"


def _gc_fault(
    pods: Sequence[Body], unready_reasons: Mapping[tuple[str, str], str]
) -> Condition | None:
    """What is wrong with the container that runs recoveries, apart from needing one."""
    others = {who: why for who, why in unready_reasons.items() if not RecoveryState.parse(why)}
    for pod in _staying(pods):
        if any(container["name"] == "gc" for container in pod["spec"]["containers"]):
            for reason, message in _faults(pod, others, only="gc"):
                return Condition(reason, message)
    return None


def _faults(
    pod: Body, unready_reasons: Mapping[tuple[str, str], str], only: str | None = None
) -> Iterator[tuple[Reason, str]]:
    name, status = pod["metadata"]["name"], pod.get("status", {})
    for condition in status.get("conditions", ()):
        if condition.get("reason") == "Unschedulable":
            cause = condition.get("message")
            yield Reason.UNSCHEDULABLE, f"pod {name} cannot be scheduled: {cause}"
    containers = *status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())
    for container in containers:
        if container["ready"] or only not in (None, container["name"]):
            continue
        state, who = container.get("state", {}), f"{container['name']} in pod {name}"
        waiting = state.get("waiting", {})
        ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
        if waiting.get("reason") in _IMAGE_FAULTS:
            image, cause = container["image"], waiting.get("message") or waiting["reason"]
            yield Reason.IMAGE_UNAVAILABLE, f"pod {name} cannot get image {image}: {cause}"
        elif waiting.get("reason") in _START_FAULTS:
            yield Reason.POD_NOT_READY, f"{who} cannot start: {waiting.get('message')}"
        elif (cause := unready_reasons.get((name, container["name"]), "starting")) != "starting":
            yield Reason.POD_NOT_READY, f"{who} is not ready: {cause}"
        elif ended and ended["exitCode"]:
            yield Reason.POD_NOT_READY, f"{who} stopped: {_termination_message(ended)}"


def _termination_message(ended: Body) -> str:
    if ended.get("reason") == "OOMKilled":
        return "it ran out of memory; raise its limit under pod.resources"
    lines = ended.get("message", "").strip().splitlines()
    return str(lines[-1]) if lines else f"exit code {ended['exitCode']}"
