"""Plans the Deployment of each StreamMirror, and the Secret that holds what they log in with.

Both belong to the cluster, so that no mirror's pod outlives it. The Secret also records each
mirror's pod settings: a suspended mirror keeps those, and still follows the cluster's image and
stores. An embedded cluster has no Deployments, and runs all mirrors in one container of its pod.
"""

from collections.abc import Iterable, Mapping, Sequence

from pydantic import TypeAdapter, ValidationError

from lakestream_operator.kube.objects import Body
from lakestream_operator.plan.conditions import Condition, Reason
from lakestream_operator.plan.workloads import naming, pods
from lakestream_operator.plan.workloads.credentials import json_files
from lakestream_operator.plan.workloads.naming import Observed, part
from lakestream_operator.resources import GROUP, Key, LakestreamCluster, Parsed, StreamMirror
from lakestream_operator.resources.cluster import Pod
from lakestream_operator.resources.mirror import MirrorPods

MIRROR = f"{GROUP}/mirror"  # Labels a pod with the name of its StreamMirror.

_APPLIED = f"{GROUP}/applied"
_RECORD = TypeAdapter(dict[str, MirrorPods])
_ADDED_TO = ("env", "volumes", "volume_mounts", "tolerations")
_MERGED = ("labels", "annotations")


def deployment_key(cluster: LakestreamCluster, name: str) -> Key:
    return Key("Deployment", cluster.metadata.namespace, f"{cluster.metadata.name}-mirror-{name}")


def recorded(cluster: LakestreamCluster, observed: Observed) -> dict[str, MirrorPods]:
    """The pod settings that were last applied, by mirror."""
    secret = observed.get(part(cluster, "mirrors"))
    if secret is None or not naming.is_owned(secret, cluster):
        return {}
    try:
        return _RECORD.validate_json(secret["metadata"]["annotations"][_APPLIED])
    except (KeyError, ValidationError):
        return {}


def wanted_pods(
    cluster: LakestreamCluster, members: Iterable[Parsed], last: Mapping[str, MirrorPods]
) -> dict[str, MirrorPods]:
    """The pod settings of each mirror. One that is suspended or invalid keeps those it last had."""
    wanted = {}
    for mirror in members:
        kind, namespace, name = mirror.key
        if (kind, namespace) != (StreamMirror.kind, cluster.metadata.namespace):
            continue
        if mirror.metadata.deletion_timestamp:
            continue
        if isinstance(mirror, StreamMirror) and not mirror.suspended:
            wanted[name] = MirrorPods(replicas=mirror.spec.replicas, pod=mirror.spec.pod)
        else:
            wanted[name] = last.get(name, MirrorPods())
    return wanted


def secret(
    cluster: LakestreamCluster,
    wanted: Mapping[str, MirrorPods],
    values: Mapping[str, Mapping[str, str] | None],
    observed: Observed,
) -> Body:
    """The Secret with a file for each mirror. None in `values` keeps that mirror's file."""
    key = part(cluster, "mirrors")
    files = json_files(values, naming.values_of(naming.owned(observed, key, cluster)))
    record = _RECORD.dump_json(dict(sorted(wanted.items())), by_alias=True, exclude_defaults=True)
    body = naming.secret(cluster, key, files, pods.MIRROR_ROLE)
    return naming.annotated(body, {_APPLIED: record.decode()})


def with_settings(cluster: LakestreamCluster, own: Pod) -> LakestreamCluster:
    """The cluster with a mirror's pod settings in place of its compactors'.

    A mirror reaches the same stores as they do, so it starts from theirs, such as PGSSLMODE.
    """
    theirs = cluster.spec.compactor.pod
    given = {name: value for name, value in own if value != Pod.model_fields[name].default}
    changes = {"resources": None, "topology_spread_constraints": ()} | given
    changes |= {name: (*getattr(theirs, name), *getattr(own, name)) for name in _ADDED_TO}
    changes |= {name: getattr(theirs, name) | getattr(own, name) for name in _MERGED}
    pod = theirs.model_copy(update=changes)
    return cluster.with_spec(compactor=cluster.spec.compactor.model_copy(update={"pod": pod}))


def reads(cluster: LakestreamCluster, settings: MirrorPods) -> set[Key]:
    """The Secrets and ConfigMaps that `deployment` looks for in `observed`."""
    sources = pods.config_sources(with_settings(cluster, settings.pod), pods.MIRROR_ROLE)
    return {each.key for each in sources}


def deployment(
    cluster: LakestreamCluster, name: str, settings: MirrorPods, image: str, observed: Observed
) -> Body:
    role = pods.MIRROR_ROLE
    template = pods.pod_template(with_settings(cluster, settings.pod), role, image, observed)
    labels = naming.selector(cluster, role) | {MIRROR: name}
    template["metadata"]["labels"] |= labels
    (container,) = template["spec"]["containers"]
    container["env"].append({"name": "LAKESTREAM_MIRROR", "value": name})
    for volume in template["spec"]["volumes"]:
        if volume["name"] == pods.MIRRORS_VOLUME and "secret" in volume:
            # A pod sees no other mirror's login.
            volume["secret"]["items"] = [{"key": f"{name}.json", "path": f"{name}.json"}]
    spec = {
        "replicas": settings.replicas,
        "selector": {"matchLabels": labels},
        "template": template,
    }
    return naming.child(cluster, deployment_key(cluster, name), role, spec=spec)


def unfit_for(cluster: LakestreamCluster, mirror: StreamMirror) -> Condition | None:
    """Refuses the pod settings that an embedded cluster cannot honour."""
    spec = mirror.spec
    if not cluster.is_embedded or (spec.replicas == 1 and spec.pod == Pod()):
        return None
    message = (
        "an embedded cluster runs all its mirrors in one container of its pod, with the settings of"
        " its compactor.pod; leave this out"
    )
    return Condition.at(
        Reason.INVALID_SPEC, ("spec", "pod" if spec.replicas == 1 else "replicas"), message
    )


def mirror_of(pod: Body) -> str | None:
    name: str | None = pod["metadata"]["labels"].get(MIRROR)
    return name


def without_mirrors(live_pods: Sequence[Body]) -> list[Body]:
    return [pod for pod in live_pods if mirror_of(pod) is None]
