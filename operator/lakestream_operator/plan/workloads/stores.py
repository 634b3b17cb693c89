"""Keeps a cluster's pods on one pair of stores.

Pods on a database and on its restored copy would both hand out the same offsets, so a rolling
update must never lead from one to the other. Each pod template is stamped with the stores that it
was made for, and every pod with another stamp stops before a new one starts. The stamp includes the
cluster's uid, since a recreated cluster's pods would wait for ever beside those that it adopted.
"""

import hashlib
from collections.abc import Iterator, Sequence

from lakestream.api.errors import InvalidArgument
from lakestream.metadata.address import database_digest
from lakestream_operator.kube.objects import Body
from lakestream_operator.plan.conditions import Condition, Reason, SpecRejected
from lakestream_operator.plan.workloads import naming
from lakestream_operator.plan.workloads.naming import Observed, key_of
from lakestream_operator.resources import GROUP, Key, LakestreamCluster

STORES = f"{GROUP}/stores"

_FIELD = "spec.metadataStore.urlSecretRef"


def database_of(cluster: LakestreamCluster, observed: Observed) -> str | None:
    """A digest of the database's address. None for an embedded cluster."""
    if cluster.spec.metadata_store is None:
        return None
    ref = cluster.spec.metadata_store.url_secret_ref
    key = Key("Secret", cluster.metadata.namespace, ref.name)
    url = naming.required_values(observed, key, _FIELD, ref.key)[ref.key]
    try:
        return database_digest(url.decode(errors="replace"))
    except InvalidArgument as error:
        message = f"{_FIELD}: in {key}, {error}"
        raise SpecRejected(Condition(Reason.INVALID_SECRET, message)) from None


def stamp(cluster: LakestreamCluster, database: str | None) -> dict[str, str]:
    """The annotation for a pod template. An embedded cluster's one pod needs none."""
    if cluster.spec.object_store is None:
        return {}
    stores = cluster.metadata.uid, cluster.spec.object_store.url, database
    return {STORES: hashlib.sha256(repr(stores).encode()).hexdigest()[:16]}


def on_other_stores(
    workloads: Sequence[Body], observed: Observed, pods: Sequence[Body]
) -> Iterator[Key]:
    """The live workloads and pods that must be gone before the planned `workloads` are applied."""
    for workload in workloads:
        planned = workload["spec"]["template"]["metadata"]
        live = observed.get(key_of(workload))
        if live and _differs(live["spec"]["template"]["metadata"], planned):
            yield key_of(workload)
        for pod in pods:
            metadata = pod["metadata"]
            is_its = metadata["labels"].get(naming.COMPONENT) == planned["labels"][naming.COMPONENT]
            if is_its and not naming.has_ended(pod) and _differs(metadata, planned):
                yield Key("Pod", metadata["namespace"], metadata["name"])


def mirrors_on_other_stores(
    cluster: LakestreamCluster, brokers: Body, observed: Observed, pods: Sequence[Body]
) -> Iterator[Key]:
    """The Deployments and pods of mirrors that must be gone before the planned `brokers` start."""
    planned, labels = brokers["spec"]["template"]["metadata"], naming.selector(cluster, "mirror")
    running = {
        key: body["spec"]["template"]["metadata"]
        for key, body in observed.items()
        if key.kind == "Deployment" and naming.is_owned(body, cluster)
    }
    for metadata in (pod["metadata"] for pod in pods if not naming.has_ended(pod)):
        running[Key("Pod", metadata["namespace"], metadata["name"])] = metadata
    for key, metadata in running.items():
        if labels.items() <= metadata["labels"].items() and _differs(metadata, planned):
            yield key


def are_the_same(planned: Body, live: Body | None) -> bool:
    """Whether a planned workload is for the stores that another, live one was made for."""
    return live is not None and not _differs(
        live["spec"]["template"]["metadata"], planned["spec"]["template"]["metadata"]
    )


def _differs(live: Body, planned: Body) -> bool:
    has, wanted = live.get("annotations", {}), planned["annotations"]
    # Without a stamp, a pod's stores are known to be the same only while all of its inputs are.
    telling = STORES if STORES in has else naming.INPUTS
    return STORES in wanted and has.get(telling) != wanted[telling]
