"""Plans the Kubernetes objects that should exist for a LakestreamCluster, given those that do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from lakestream_operator.kube.objects import Body
from lakestream_operator.plan.conditions import Condition, Reason, SpecRejected, refused
from lakestream_operator.plan.workloads import credentials, naming, network, pods, stores
from lakestream_operator.plan.workloads.naming import Observed, child, key_of, owned, part
from lakestream_operator.plan.workloads.suspension import with_record
from lakestream_operator.resources import Key, LakestreamCluster
from lakestream_operator.resources.cluster import Embedded

# The parts that are pruned when unused. The volume is not, as it holds data, and the catalogs'
# Secret follows the engine's plan.
_OPTIONAL = ("authority", "certificate", "account", "external", "monitor")


@dataclass
class Workloads:
    """The objects to apply and to delete. With an `error`, the plan stopped part of the way."""

    objects: list[Body] = field(default_factory=list)  # In the order in which to apply them.
    unwanted: list[Key] = field(default_factory=list)
    error: Condition | None = None


def reads(cluster: LakestreamCluster) -> set[Key]:
    """Every object that `plan_workloads` looks for in `observed`."""
    keys = {part(cluster, name) for name in naming.PARTS}
    keys |= {each.key for role in pods.ROLES for each in pods.config_sources(cluster, role)}
    if account := cluster.spec.service_account.name:
        keys.add(Key("ServiceAccount", cluster.metadata.namespace, account))
    return keys | set(filter(None, [credentials.tls_key(cluster)]))


def components(cluster: LakestreamCluster) -> dict[str, int | None]:
    """The cluster's workloads and their numbers of pods. None leaves that to an autoscaler."""
    spec = cluster.spec
    if cluster.is_embedded:
        return {"broker": min(spec.broker.replicas, 1)}
    compactors = spec.compactor.replicas if "replicas" in spec.compactor.model_fields_set else None
    return {"broker": spec.broker.replicas, "compactor": compactors, "gc": 1}


def plan_workloads(
    cluster: LakestreamCluster,
    observed: Observed,
    installation: naming.Installation,
    now: datetime,
    live_pods: Sequence[Body] = (),
    mirroring: bool = False,
) -> Workloads:
    """Plans every object. While a reference is at fault, pods stay and nothing is pruned."""
    plan = Workloads()

    def want(*bodies: Body) -> None:
        for body in bodies:
            owned(observed, key_of(body), cluster)
            plan.objects.append(body)

    try:
        want(with_record(credentials.token_secret(cluster, observed), cluster))
        want(*credentials.tls_secrets(cluster, observed, now))
        with_secrets = {**observed, **{key_of(body): body for body in plan.objects}}
        credentials.tls_config(cluster, with_secrets, now)
        want(*_account(cluster, observed))
        if not (image := cluster.spec.image or installation.image):
            message = "needed, since the operator was started without --image"
            raise refused(Reason.INVALID_SPEC, ("spec", "image"), message)
        workloads = [
            _workload(cluster, component, replicas, image, with_secrets, mirroring)
            for component, replicas in components(cluster).items()
        ]
        if cluster.is_embedded:
            want(_volume(cluster))
        want(network.network_policy(cluster, installation, mirroring), _disruption_budget(cluster))
        want(*network.services(cluster))
        leaving = list(stores.on_other_stores(workloads, observed, live_pods))
        leaving += stores.mirrors_on_other_stores(cluster, workloads[0], observed, live_pods)
        if leaving:
            plan.unwanted = [k for k in leaving if k.kind != "Pod" and owned(observed, k, cluster)]
            names = ", ".join(f"{key.kind} {key.name}" for key in leaving)
            message = (
                "what was made for another database, another bucket or an earlier cluster of this"
                f" name must be gone before new pods start: {names}"
            )
            raise SpecRejected(Condition(Reason.ROLLING_OUT, message))
        want(*workloads)
        if cluster.spec.monitoring.pod_monitor.enabled:
            want(network.pod_monitor(cluster, mirroring))
    except SpecRejected as rejected:
        plan.error = rejected.condition
        return plan
    in_use = {*map(key_of, plan.objects), credentials.tls_key(cluster)}
    in_use.add(Key("ServiceAccount", cluster.key.namespace, cluster.spec.service_account.name))
    for key in (part(cluster, name) for name in _OPTIONAL):
        if key not in in_use and key in observed and naming.is_owned(observed[key], cluster):
            plan.unwanted.append(key)
    return plan


def _account(cluster: LakestreamCluster, observed: Observed) -> list[Body]:
    account = cluster.spec.service_account
    if account.name:
        if (key := Key("ServiceAccount", cluster.metadata.namespace, account.name)) not in observed:
            path = ("spec", "serviceAccount", "name")
            raise refused(Reason.SERVICE_ACCOUNT_NOT_FOUND, path, f"{key} does not exist")
        return []
    body = child(cluster, part(cluster, "account"), automountServiceAccountToken=False)
    return [naming.annotated(body, account.annotations)]


def _volume(cluster: LakestreamCluster) -> Body:
    embedded = cluster.spec.embedded or Embedded()
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": embedded.size}},
        "storageClassName": embedded.storage_class_name,
    }
    body = child(cluster, part(cluster, "volume"), spec=naming.without_empty(spec))
    del body["metadata"]["ownerReferences"]  # The data outlives the cluster.
    return naming.annotated(body, naming.NEVER_PRUNED)


def _disruption_budget(cluster: LakestreamCluster) -> Body:
    spec = {
        "selector": {"matchLabels": naming.selector(cluster, "broker")},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return child(cluster, part(cluster, "disruption-budget"), "broker", spec=spec)


def _workload(
    cluster: LakestreamCluster,
    component: str,
    replicas: int | None,
    image: str,
    observed: Observed,
    mirroring: bool,
) -> Body:
    spec: Body = {
        "replicas": replicas,
        "selector": {"matchLabels": naming.selector(cluster, component)},
        "template": pods.pod_template(cluster, component, image, observed, mirroring),
    }
    if component == "broker":
        spec |= {"serviceName": part(cluster, "peers").name, "podManagementPolicy": "Parallel"}
    elif component == "gc":
        # An old pod would otherwise stay until the new one is ready, with a withdrawn spec.recover.
        spec["strategy"] = {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
    return child(cluster, part(cluster, component), component, spec=naming.without_empty(spec))
