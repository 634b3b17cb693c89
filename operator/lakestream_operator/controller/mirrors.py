"""Applies the pods and the Secret of a cluster's mirrors, as one part of its pass."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import replace

from lakestream_operator.controller.apply import Applier
from lakestream_operator.controller.brokers import unready_reasons
from lakestream_operator.controller.cache import ObjectCache
from lakestream_operator.kube.objects import Body
from lakestream_operator.plan.conditions import Condition, Reason, SpecRejected
from lakestream_operator.plan.engine.planner import EnginePlan
from lakestream_operator.plan.workloads import health, mirrors, naming, stores
from lakestream_operator.plan.workloads.naming import part, selector
from lakestream_operator.resources import Key, LakestreamCluster, Parsed, StreamMirror

Apply = Callable[[Body, dict[Key, Body]], Awaitable[Condition | None]]

# The engine says these of a mirror that it has. A fault of its pods explains more than they do.
_REPORTED = (
    *(Reason.MIRRORING, Reason.PROMOTING, Reason.PROMOTED, Reason.SOURCE_GREW),
    *(Reason.RECORDS_MISSED, Reason.MIRROR_NOT_RUNNING),
)


class MirrorPass:
    """One pass over a cluster's mirrors. What is wrong with one holds up no other resource."""

    def __init__(
        self, cluster: LakestreamCluster, members: Iterable[Parsed], observed: dict[Key, Body]
    ) -> None:
        self._cluster, self._observed = cluster, observed
        self._members = [each for each in members if each.key.kind == StreamMirror.kind]
        self._last = mirrors.recorded(cluster, observed)
        self._declared = mirrors.wanted_pods(cluster, self._members, self._last)
        self._names = {*self._last, *self._declared}
        self._pods: Sequence[Body] = ()

    @property
    def any_running(self) -> bool:
        return bool(self._last and self._declared)

    async def observe(self, objects: ObjectCache) -> None:
        """Adds the mirrors' Deployments, and what their pods read, to the observed objects."""
        cluster = self._cluster
        self._pods = await objects.pods(cluster.metadata.namespace, selector(cluster))
        self._names.update(filter(None, map(mirrors.mirror_of, self._pods)))
        keys = {mirrors.deployment_key(cluster, name) for name in self._names}
        keys = keys.union(*(mirrors.reads(cluster, each) for each in self._declared.values()))
        self._observed.update(await objects.read(keys - self._observed.keys()))

    async def apply(
        self,
        plan: EnginePlan,
        accepted: Collection[str],
        image: str | None,
        applier: Applier,
        apply: Apply,
    ) -> dict[Key, Condition]:
        """Returns the conditions that replace those of `plan`.

        A mirror first gets pods once the engine has `accepted` it. An image without the role would
        otherwise take an embedded cluster's brokers down with it.
        """
        cluster, observed = self._cluster, self._observed
        wanted = {n: own for n, own in self._declared.items() if n in self._last or n in accepted}
        # The Secret names the Deployments that may exist, so it is made first and goes last.
        unwanted = [mirrors.deployment_key(cluster, n) for n in self._names - wanted.keys()]
        for key in unwanted + ([] if wanted else [part(cluster, "mirrors")]):
            if key in observed and naming.is_owned(observed[key], cluster):
                await applier.delete(observed.pop(key))
        faults: dict[str, Condition | None] = {}
        if wanted:
            try:
                body = mirrors.secret(cluster, wanted, plan.mirror_secrets, observed)
                error = await apply(body, observed)
            except SpecRejected as rejected:
                error = rejected.condition
            for name in wanted:
                faults[name] = error or await self._apply_pods(name, image, apply)
        conditions = {}
        for mirror in self._members:
            planned = plan.conditions.get(mirror.key)
            if isinstance(mirror, StreamMirror) and planned and planned.reason in _REPORTED:
                fault = faults.get(mirror.key.name) or await self._fault(mirror, planned)
                if fault:
                    conditions[mirror.key] = replace(fault, details=planned.details)
        return conditions

    async def _apply_pods(self, name: str, image: str | None, apply: Apply) -> Condition | None:
        cluster, observed = self._cluster, self._observed
        # A suspended cluster's spec may name an image or stores that are not to be used yet.
        if cluster.is_embedded or cluster.suspended or not image:
            return None
        try:
            naming.owned(observed, mirrors.deployment_key(cluster, name), cluster)
            body = mirrors.deployment(cluster, name, self._declared[name], image, observed)
        except SpecRejected as rejected:
            return rejected.condition
        if not stores.are_the_same(body, observed.get(part(cluster, "broker"))):
            return Condition(Reason.CLUSTER_NOT_READY, f"Waiting for the pods of {cluster.key}")
        return await apply(body, observed)

    async def _fault(self, mirror: StreamMirror, planned: Condition) -> Condition | None:
        """Why the mirror's pods are not as its spec says."""
        cluster, name = self._cluster, mirror.metadata.name
        if cluster.suspended and planned.reason is Reason.MIRROR_NOT_RUNNING:
            message = f"{planned.message}; no pod is started while {cluster.key} is suspended"
            return replace(planned, message=message)
        if cluster.is_embedded:
            return mirrors.unfit_for(cluster, mirror)
        if not mirror.spec.replicas:
            return Condition(Reason.SCALED_TO_ZERO, "spec.replicas is 0, so nothing is copied")
        pods = [pod for pod in self._pods if mirrors.mirror_of(pod) == name]
        workload = self._observed.get(mirrors.deployment_key(cluster, name))
        fault = health.workload_condition("mirror", workload, pods, await unready_reasons(pods))
        # What a promotion waits for says more than a rollout does.
        is_promoting = planned.reason is Reason.PROMOTING
        return None if fault and is_promoting and fault.reason is Reason.ROLLING_OUT else fault
