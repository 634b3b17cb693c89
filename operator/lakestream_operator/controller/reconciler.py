"""One pass over one cluster and every resource that refers to it.

A pass depends only on what exists now, never on which event led to it. A step that fails leaves a
condition for the resource it concerns, and the other steps go on.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from lakestream_operator.admin_client import converge
from lakestream_operator.controller.apply import Applier
from lakestream_operator.controller.brokers import Address, AdminConnection, unready_reasons
from lakestream_operator.controller.cache import CachedResource, ObjectCache, ResourceCache
from lakestream_operator.controller.status_writer import FINALIZER, StatusWriter
from lakestream_operator.kube.client import Kube, KubeError
from lakestream_operator.plan.conditions import Condition, Health, Reason, SpecRejected
from lakestream_operator.plan.engine.planner import EnginePlan, Planner, invalid, without_cluster
from lakestream_operator.plan.workloads import credentials, health, network, planner, suspension
from lakestream_operator.plan.workloads.credentials import TlsConfig
from lakestream_operator.plan.workloads.naming import (
    COMPONENT,
    Body,
    Installation,
    key_of,
    part,
    selector,
    values_of,
)
from lakestream_operator.plan.workloads.pods import live_files
from lakestream_operator.resources import (
    GROUP,
    Invalid,
    Key,
    LakestreamCluster,
    Resource,
    StreamUser,
)

_FILES = f"{GROUP}/files"

Declared = dict[CachedResource, Resource | Invalid]


@dataclass(frozen=True)
class Dependencies:
    """What the passes of all clusters have in common."""

    kube: Kube
    resources: ResourceCache
    statuses: StatusWriter
    installation: Installation
    namespaces: Sequence[str]
    admin_address: Address | None


class Reconciler:
    def __init__(self, key: Key, dependencies: Dependencies, wake: Callable[[], None]) -> None:
        self._key = key
        self._dependencies = dependencies
        self.objects = ObjectCache(dependencies.kube, wake)
        self._applier = Applier(dependencies.kube, self.objects)
        self._admin = AdminConnection(dependencies.admin_address)
        self._planner = Planner(dependencies.namespaces)

    async def reconcile(self, *, refresh: bool) -> bool:
        """Returns whether the cluster waits for something that no watch will report."""
        entries = self._dependencies.resources.of_cluster(self._key)
        own = entries.pop(self._key, None)
        # Entries change while a pass waits, so it works on the resources as they were.
        declared = {cached: cached.resource for cached in entries.values()}
        if own is None or own.resource.metadata.deletion_timestamp:
            await self._release(declared)
            return False
        if not isinstance(cluster := own.resource, LakestreamCluster):
            assert isinstance(cluster, Invalid)
            self._report_invalid(own, cluster, declared)
            return False
        if cluster.suspended:
            token = part(cluster, "token")
            found = await self.objects.read([token])
            cluster = suspension.as_last_applied(cluster, found.get(token))
        return await self._converge(own, cluster, declared, refresh)

    async def close(self) -> None:
        await self._admin.close()

    async def _converge(
        self, own: CachedResource, cluster: LakestreamCluster, declared: Declared, refresh: bool
    ) -> bool:
        now = datetime.now(UTC)
        observed = await self.objects.read(planner.reads(cluster))
        cluster = network.with_address(cluster, observed)
        blocked = None if cluster.suspended else await self._apply_workloads(cluster, observed, now)
        login = planner.admin_login(cluster, observed, now)

        tls = login.tls if login else None
        secrets, objections = await self._tenant_secrets(cluster, declared, tls)
        client = None
        if login and health.brokers_ready(cluster, observed):
            client = await self._admin.client(cluster, login)
        plan = await converge(
            self._planner, client, cluster, list(declared.values()), secrets, refresh=refresh
        )
        unshared = await self._share_catalog_secrets(cluster, plan, observed)
        for cached, resource in declared.items():
            condition = objections.get(key := resource.key) or plan.conditions.get(key)
            self._dependencies.statuses.submit(cached, resource, condition, key in plan.finalizers)
        self._applier.forget(but={*observed, *(Key("Secret", *name) for name in secrets)})

        pods = await self.objects.pods(cluster.metadata.namespace, selector(cluster))
        await self._refresh_files(cluster, pods, observed)
        if cluster.suspended:
            self._dependencies.statuses.submit(own, cluster, None)
            return False
        condition = (
            blocked
            or unshared
            or network.missing_address(cluster)
            or health.pods_condition(cluster, observed, pods, await unready_reasons(pods))
            or network.pending_address(cluster)
            or _engine_condition(plan.conditions[cluster.key], client.error if client else None)
        )
        condition = health.with_scale_note(condition, cluster)
        details = health.cluster_details(
            cluster, observed, client.last if client else None, own.status
        )
        self._dependencies.statuses.submit(own, cluster, replace(condition, details=details))
        return condition.health is Health.RECONCILING or any(
            each.reason is Reason.CHECKING_CATALOG for each in plan.conditions.values()
        )

    async def _apply_workloads(
        self, cluster: LakestreamCluster, observed: dict[Key, Body], now: datetime
    ) -> Condition | None:
        pods = await self.objects.pods(cluster.metadata.namespace, selector(cluster))
        plan = planner.plan_workloads(cluster, observed, self._dependencies.installation, now, pods)
        first = None
        for body in plan.objects:
            if refusal := await self._ensure(body, observed):
                if body["kind"] == "Secret":
                    return refusal  # the pods were planned from its content
                first = first or refusal
        for key in plan.unwanted:
            await self._applier.remove(observed.pop(key))
        return plan.blocked or first

    async def _tenant_secrets(
        self, cluster: LakestreamCluster, declared: Declared, tls: TlsConfig | None
    ) -> tuple[dict[tuple[str, str], dict[str, bytes]], dict[Key, Condition]]:
        """Writes each user's Secret, and returns the Secrets that the engine's plan may read."""
        admitted = [
            resource
            for resource in declared.values()
            if any(resource.secret_keys()) and cluster.allows(resource.metadata.namespace)
        ]
        users = [user for user in admitted if isinstance(user, StreamUser)]
        keys = {Key("Secret", *name) for resource in admitted for name in resource.secret_keys()}
        observed = await self.objects.read(keys | set(map(credentials.user_secret_key, users)))
        objections = {}
        for user in users:
            if user.suspended or user.metadata.deletion_timestamp:
                continue
            key = credentials.user_secret_key(user)
            try:
                body = credentials.user_secret(user, cluster, observed, tls)
                objection = await self._ensure(body, observed)
            except SpecRejected as rejected:
                # The engine's plan explains a missing password itself.
                objection = (
                    rejected.condition if rejected.condition.reason is Reason.NAME_TAKEN else None
                )
                if objection:
                    del observed[key]
            except KubeError as error:
                if error.status == 0:
                    raise
                # A webhook that fails in one tenant's namespace must not hold up the others.
                objection = Condition(Reason.APPLY_FAILED, str(error))
            if objection:
                objections[user.key] = objection
        secrets = {(key.namespace, key.name): values_of(body) for key, body in observed.items()}
        return secrets, objections

    async def _share_catalog_secrets(
        self, cluster: LakestreamCluster, plan: EnginePlan, observed: dict[Key, Body]
    ) -> Condition | None:
        try:
            body = credentials.catalog_secret(cluster, plan.catalog_secrets, observed)
        except SpecRejected as rejected:
            return rejected.condition
        return await self._ensure(body, observed)

    async def _ensure(self, body: Body, observed: dict[Key, Body]) -> Condition | None:
        """The API server's objection to the object, if it has one."""
        key = key_of(body)
        try:
            observed[key] = await self._applier.ensure(body, observed.get(key))
        except KubeError as error:
            if error.status == 404 and key.kind == "PodMonitor":
                message = "spec.monitoring.podMonitor: install the Prometheus operator's CRDs"
                return Condition(Reason.APPLY_FAILED, message)
            # A pod setting of the wrong type comes back as a 500.
            if error.status in (400, 422) or "failed to create typed patch object" in str(error):
                return Condition(Reason.APPLY_REFUSED, str(error))
            if error.status in (403, 413):
                return Condition(Reason.APPLY_FAILED, str(error))
            raise
        return None

    async def _refresh_files(
        self, cluster: LakestreamCluster, pods: list[Body], observed: dict[Key, Body]
    ) -> None:
        """A kubelet updates mounted Secrets every minute or so, or at once when the pod changes."""
        for pod in pods:
            metadata = pod["metadata"]
            files = live_files(cluster, metadata["labels"].get(COMPONENT, ""))
            versions = ",".join(
                observed[key]["metadata"]["resourceVersion"] for key in files if key in observed
            )
            if versions and metadata.get("annotations", {}).get(_FILES) != versions:
                key = Key("Pod", metadata["namespace"], metadata["name"])
                with contextlib.suppress(KubeError):  # the kubelet gets there anyway
                    patch = {"metadata": {"annotations": {_FILES: versions}}}
                    metadata |= (await self._dependencies.kube.merge(key, patch))["metadata"]

    async def _release(self, declared: Declared) -> None:
        """With no cluster there is nobody to erase data, so nothing may wait for that."""
        await self._admin.close()
        self.objects.forget()
        watched = (
            not self._dependencies.namespaces
            or self._key.namespace in self._dependencies.namespaces
        )
        if watched and any(FINALIZER in cached.finalizers for cached in declared):
            live = await self._dependencies.kube.get(self._key)
            if live and "deletionTimestamp" not in live["metadata"]:
                return  # its event is on the way
        for cached, resource in declared.items():
            condition = without_cluster(resource)
            if not watched:
                message = f"spec.clusterRef: the operator does not watch {self._key.namespace}"
                condition = replace(condition, message=message)
            self._dependencies.statuses.submit(
                cached, resource, None if resource.suspended else condition, False
            )

    def _report_invalid(self, own: CachedResource, cluster: Invalid, declared: Declared) -> None:
        self._dependencies.statuses.submit(
            own, cluster, None if cluster.suspended else invalid(cluster)
        )
        message = f"{cluster.key} is not valid"
        waiting = Condition(Reason.CLUSTER_NOT_READY, message, provisional=True)
        for cached, resource in declared.items():
            self._dependencies.statuses.submit(
                cached, resource, None if resource.suspended else waiting
            )


def _engine_condition(settings: Condition, error: str | None) -> Condition:
    if error:
        return Condition(Reason.BROKERS_UNREACHABLE, f"the admin API: {error}")
    return replace(settings, provisional=False)
