"""Reconciles one cluster and every resource that refers to it, which are its *members*.

A pass depends only on what exists now, never on which event led to it. A step that fails leaves a
condition for the resource it concerns, and the other steps go on.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple

from lakestream_operator.admin_client import AdminClient, converge
from lakestream_operator.controller.apply import Applier
from lakestream_operator.controller.brokers import Address, AdminConnection, unready_reasons
from lakestream_operator.controller.cache import CachedResource, ObjectCache, ResourceCache
from lakestream_operator.controller.mirrors import MirrorPass
from lakestream_operator.controller.status_writer import FINALIZER, StatusWriter
from lakestream_operator.kube.client import Kube, KubeError
from lakestream_operator.kube.objects import Body
from lakestream_operator.plan import conditions
from lakestream_operator.plan.conditions import Condition, Health, Reason, SpecRejected
from lakestream_operator.plan.engine.planner import EnginePlan, Planner
from lakestream_operator.plan.workloads import credentials, health, naming, network, planner
from lakestream_operator.plan.workloads.mirrors import without_mirrors
from lakestream_operator.plan.workloads.naming import Installation, part, selector
from lakestream_operator.plan.workloads.pods import live_files
from lakestream_operator.plan.workloads.recovery import with_recovery_note
from lakestream_operator.plan.workloads.suspension import as_last_applied
from lakestream_operator.resources import GROUP, Invalid, Key, LakestreamCluster, Parsed, StreamUser

_FILES = f"{GROUP}/files"
_SOON_OVER = (Reason.CHECKING_CATALOG, Reason.MIRROR_NOT_RUNNING, Reason.PROMOTING)

Members = dict[CachedResource, Parsed]


@dataclass(frozen=True)
class Intervals:
    """The controller's intervals and timeouts, in seconds."""

    poll: float = 10  # Between reads of a cluster's engine, for drift and counters.
    retry: float = 1  # The first wait after a failure, or for a cluster that is not ready.
    resync: float = 600  # Between fresh reads of every object that a cluster owns.
    silence: float = 70  # A watch that is silent this long is dead: bookmarks come every 60.
    request: float = 30  # The longest wait for the API server.
    lease: float = 15  # The duration of the leader's Lease.


@dataclass(frozen=True)
class Settings:
    """What the operator was started with."""

    installation: Installation
    namespaces: Sequence[str] = ()  # Those to watch. Empty means all.
    admin_address: Address | None = None
    intervals: Intervals = Intervals()


@dataclass(frozen=True)
class Dependencies:
    """What the reconcilers of all clusters share."""

    kube: Kube
    resources: ResourceCache
    statuses: StatusWriter
    settings: Settings


class Result(NamedTuple):
    """What a pass asks of its queue."""

    requeue: bool = False  # The cluster waits for something that no watch will report.


class Reconciler:
    """Brings one cluster's workloads, Secrets, engine and statuses in line with its resources."""

    def __init__(self, key: Key, dependencies: Dependencies, wake: Callable[[], None]) -> None:
        self._key, self._dependencies, self._statuses = key, dependencies, dependencies.statuses
        self._settings = dependencies.settings
        self.objects = ObjectCache(dependencies.kube, wake)
        self._applier = Applier(dependencies.kube, self.objects)
        self._admin = AdminConnection(self._settings.admin_address)
        self._planner = Planner(self._settings.namespaces)

    async def reconcile(self, *, refresh: bool) -> Result:
        """Runs one pass. With `refresh`, it reads the engine's state again, to find drift."""
        resources = self._dependencies.resources.of_cluster(self._key)
        own = resources.pop(self._key, None)
        # The cache changes while a pass waits, so the pass works on the resources as they were.
        members = {cached: cached.resource for cached in resources.values()}
        if own is None or own.resource.metadata.deletion_timestamp:
            await self._finalize(members)
            return Result()
        if not isinstance(cluster := own.resource, LakestreamCluster):
            assert isinstance(cluster, Invalid)
            self._report_invalid(own, cluster, members)
            return Result()
        if cluster.suspended:
            token = part(cluster, "token")
            found = await self.objects.read([token])
            cluster = as_last_applied(cluster, found.get(token))
        return await self._reconcile(own, cluster, members, refresh)

    async def close(self) -> None:
        await self._admin.close()

    async def _reconcile(
        self, own: CachedResource, cluster: LakestreamCluster, members: Members, refresh: bool
    ) -> Result:
        now = datetime.now(UTC)
        observed = await self.objects.read(planner.reads(cluster))
        cluster = network.with_address(cluster, observed)
        mirrors = MirrorPass(cluster, members.values(), observed)
        await mirrors.observe(self.objects)
        workload_error = await self._apply_workloads(cluster, observed, now, mirrors.any_running)
        login = credentials.admin_login(cluster, observed, now)
        secrets, user_errors = await self._apply_user_secrets(cluster, members, login)

        client = None
        if login and health.brokers_ready(cluster, observed):
            client = await self._admin.client(cluster, login)
        plan = await converge(
            self._planner, client, cluster, list(members.values()), secrets, refresh=refresh
        )
        catalog_secret_error = await self._apply_catalog_secret(cluster, plan, observed)
        image = cluster.spec.image or self._settings.installation.image
        accepted = client.last.catalog.mirrors if client and client.last else {}
        errors = user_errors | await mirrors.apply(
            plan, accepted, image, self._applier, self._apply
        )
        for cached, resource in members.items():
            condition = errors.get(key := resource.key) or plan.conditions.get(key)
            self._statuses.submit(cached, resource, condition, key in plan.finalizers)
        self._applier.forget(but={*observed, *(Key("Secret", *name) for name in secrets)})

        pods = await self.objects.pods(cluster.metadata.namespace, selector(cluster))
        await self._refresh_mounts(cluster, pods, observed)
        pods = without_mirrors(pods)  # Their faults are those of their StreamMirrors.
        if cluster.suspended:
            self._statuses.submit(own, cluster, None)
            return Result()
        ready = (
            workload_error
            or catalog_secret_error
            or network.missing_address(cluster)
            or health.pods_condition(cluster, observed, pods, await unready_reasons(pods))
            or network.pending_address(cluster)
            or _check_engine(plan.conditions[cluster.key], client)
        )
        report = client.last if client else None
        details = health.cluster_details(cluster, observed, report, own.status)
        journal = await client.journal(refresh=refresh) if client else None
        details |= health.journal_details(journal, own.status)
        ready = with_recovery_note(health.with_scale_note(ready, cluster), cluster, journal)
        ready = replace(ready, details=details)
        self._statuses.submit(own, cluster, ready)
        checking = any(each.reason in _SOON_OVER for each in plan.conditions.values())
        return Result(requeue=ready.health is Health.RECONCILING or checking)

    async def _apply_workloads(
        self, cluster: LakestreamCluster, observed: dict[Key, Body], now: datetime, mirroring: bool
    ) -> Condition | None:
        if cluster.suspended:
            return None
        pods = await self.objects.pods(cluster.metadata.namespace, selector(cluster))
        plan = planner.plan_workloads(
            cluster, observed, self._settings.installation, now, pods, mirroring
        )
        first_error = None
        for body in plan.objects:
            if error := await self._apply(body, observed):
                if body["kind"] == "Secret":
                    return error  # The pods were planned from its content.
                first_error = first_error or error
        for key in plan.unwanted:
            await self._applier.delete(observed.pop(key))
        return plan.error or first_error

    async def _apply_user_secrets(
        self, cluster: LakestreamCluster, members: Members, login: credentials.AdminLogin | None
    ) -> tuple[dict[tuple[str, str], dict[str, bytes]], dict[Key, Condition]]:
        """Writes each user's Secret. Returns the Secrets that plans may read, and the errors."""
        admitted = [
            resource
            for resource in members.values()
            if any(resource.secret_keys()) and cluster.allows(resource.metadata.namespace)
        ]
        users = [user for user in admitted if isinstance(user, StreamUser)]
        keys = {Key("Secret", *name) for resource in admitted for name in resource.secret_keys()}
        observed = await self.objects.read(keys | set(map(credentials.user_secret_key, users)))
        tls, errors = login.tls if login else None, {}
        for user in users:
            if user.suspended or user.metadata.deletion_timestamp:
                continue
            key = credentials.user_secret_key(user)
            try:
                body = credentials.user_secret(user, cluster, observed, tls)
                failure = await self._apply(body, observed)
            except SpecRejected as rejected:
                # The engine's plan explains a missing password itself.
                if rejected.condition.reason is not Reason.NAME_TAKEN:
                    continue
                failure = rejected.condition
                del observed[key]
            except KubeError as error:
                if error.status == 0:
                    raise
                # A webhook that fails in one tenant's namespace must not hold up the others.
                failure = Condition(Reason.APPLY_FAILED, str(error))
            if failure:
                errors[user.key] = failure
        secrets = {key.namespaced_name: naming.values_of(body) for key, body in observed.items()}
        return secrets, errors

    async def _apply_catalog_secret(
        self, cluster: LakestreamCluster, plan: EnginePlan, observed: dict[Key, Body]
    ) -> Condition | None:
        try:
            body = credentials.catalog_secret(cluster, plan.catalog_secrets, observed)
        except SpecRejected as rejected:
            return rejected.condition
        return await self._apply(body, observed)

    async def _apply(self, body: Body, observed: dict[Key, Body]) -> Condition | None:
        """Applies the object. If the API server refuses it, returns the condition that says so."""
        key = naming.key_of(body)
        try:
            observed[key] = await self._applier.apply(body, observed.get(key))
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

    async def _refresh_mounts(
        self, cluster: LakestreamCluster, pods: list[Body], observed: dict[Key, Body]
    ) -> None:
        """Annotates pods whose Secrets changed: the kubelet then remounts them without delay."""
        for pod in pods:
            metadata = pod["metadata"]
            files = live_files(cluster, metadata["labels"].get(naming.COMPONENT, ""))
            versions = ",".join(
                observed[key]["metadata"]["resourceVersion"] for key in files if key in observed
            )
            if versions and metadata.get("annotations", {}).get(_FILES) != versions:
                key = Key("Pod", metadata["namespace"], metadata["name"])
                with contextlib.suppress(KubeError):  # The kubelet catches up anyway.
                    patch = {"metadata": {"annotations": {_FILES: versions}}}
                    metadata |= (await self._dependencies.kube.merge(key, patch))["metadata"]

    async def _finalize(self, members: Members) -> None:
        """Lets go of the members of a cluster that is gone: no broker is left to erase data."""
        await self._admin.close()
        self.objects.forget()
        watched = not self._settings.namespaces or self._key.namespace in self._settings.namespaces
        if watched and any(FINALIZER in cached.finalizers for cached in members):
            live = await self._dependencies.kube.get(self._key)
            if live and "deletionTimestamp" not in live["metadata"]:
                return  # The cluster exists, and its event is on the way.
        for cached, resource in members.items():
            condition = conditions.without_cluster(resource)
            if not watched:
                message = f"spec.clusterRef: the operator does not watch {self._key.namespace}"
                condition = replace(condition, message=message)
            shown = None if resource.suspended else condition
            self._statuses.submit(cached, resource, shown, holds_finalizer=False)

    def _report_invalid(self, own: CachedResource, cluster: Invalid, members: Members) -> None:
        invalid = None if cluster.suspended else conditions.invalid(cluster)
        self._statuses.submit(own, cluster, invalid)
        message = f"{cluster.key} is not valid"
        waiting = Condition(Reason.CLUSTER_NOT_READY, message, provisional=True)
        for cached, resource in members.items():
            self._statuses.submit(cached, resource, None if resource.suspended else waiting)


def _check_engine(settings: Condition, client: AdminClient | None) -> Condition:
    if client and client.error:
        return Condition(Reason.BROKERS_UNREACHABLE, f"the admin API: {client.error}")
    return replace(settings, provisional=False)
