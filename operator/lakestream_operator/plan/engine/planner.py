"""The engine state that one cluster's resources declare, as a difference from what it has.

The engine's catalog is the only memory: it holds each incumbent and each last good state. So a
plan is the same after a restart of the operator, in `lakestream dev` and in `lakestream validate`.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs

from lakestream.api import admin, unknown_fields, users
from lakestream.api.catalog import Catalog
from lakestream.api.policy import CatalogType
from lakestream_operator.plan.conditions import Condition, Health, Reason, SpecRejected
from lakestream_operator.plan.engine import convert
from lakestream_operator.plan.engine.changeset import READY, ChangeSet, Declared
from lakestream_operator.plan.engine.convert import Secrets
from lakestream_operator.plan.engine.notices import add_notices
from lakestream_operator.plan.engine.policies import (
    add_table_states,
    check_baseline,
    plan_baselines,
)
from lakestream_operator.plan.engine.streams import StreamPlanner
from lakestream_operator.resources import (
    KINDS,
    Invalid,
    Key,
    LakestreamCluster,
    MaterializationPolicy,
    Resource,
    Stream,
    StreamUser,
    TableCatalog,
)


@dataclass(frozen=True)
class EnginePlan:
    changes: list[admin.Change]
    # For each resource that is neither suspended nor on its way out. The cluster's own condition
    # covers only its settings in the engine.
    conditions: dict[Key, Condition]
    # The compactor's secret connection values, by catalog. None: keep the ones it has.
    catalog_secrets: dict[str, dict[str, str] | None] = field(repr=False)
    # The Streams that must hold the finalizer now.
    finalizers: set[Key]
    version: str


class Planner:
    """Plans for one cluster. It remembers only what spares it work on unchanged objects."""

    def __init__(self, watched: Collection[str] = ()) -> None:
        """`watched` are the only namespaces whose resources it is shown; none for all."""
        self._watched = watched
        self._streams = StreamPlanner()

    def plan(
        self,
        cluster: LakestreamCluster,
        resources: Iterable[Resource | Invalid],
        secrets: Secrets,
        report: admin.Report | None,
    ) -> EnginePlan:
        """`report` is None while the engine has not answered."""
        known = report or admin.Report()
        changeset = ChangeSet(known, self._unseen(cluster, known.catalog))
        kinds, disallowed = _sort(changeset, cluster, resources)
        catalogs: Declared[TableCatalog] = kinds[TableCatalog.kind]
        policies: Declared[MaterializationPolicy] = kinds[MaterializationPolicy.kind]

        catalog_secrets = _plan_catalogs(changeset, cluster, catalogs, secrets)
        _plan_users(changeset, cluster, kinds[StreamUser.kind], secrets)
        if not cluster.suspended:
            changeset.conditions[cluster.key] = _plan_settings(changeset, cluster)
        kept = plan_baselines(changeset, cluster, policies, disallowed)
        overridable = {
            name: catalog.spec.allowed_overrides
            for (namespace, name), catalog in (catalogs.frozen | catalogs.active).items()
            if isinstance(catalog, TableCatalog) and namespace == cluster.metadata.namespace
        }
        finalizers = self._streams.plan(changeset, kinds[Stream.kind], policies, overridable)
        add_table_states(changeset, policies)
        for key, reason in kept.items():
            if (condition := changeset.conditions.get(key)) and condition.health is Health.READY:
                # One tenant's slip does not make the cluster unready.
                said = replace(condition, message=reason.message) if key == cluster.key else reason
                changeset.conditions[key] = replace(said, details=condition.details)
        add_notices(changeset, cluster.key)

        if report is None:
            _await_engine(changeset, cluster)
            leaving = kinds[Stream.kind].deleting
            finalizers |= {
                s.key for s in leaving if s.spec.deletion_policy == "Delete" and not s.suspended
            }
        release = changeset.report.release
        return EnginePlan(
            changeset.changes, changeset.conditions, catalog_secrets, finalizers, release
        )

    def _unseen(self, cluster: LakestreamCluster, catalog: Catalog) -> set[str]:
        if not self._watched:
            return set()
        names = {*catalog.namespaces, *(user.namespace for user in catalog.users.values())}
        return {name for name in names if name not in self._watched and cluster.allows(name)}


def without_cluster(resource: Resource | Invalid) -> Condition:
    message = f"{resource.cluster_key} does not exist"
    return replace(
        Condition.at(Reason.CLUSTER_NOT_FOUND, ("spec", "clusterRef"), message), details={}
    )


def invalid(resource: Invalid) -> Condition:
    return Condition.about(Reason.INVALID_SPEC, *resource.problems)


def _sort(
    changeset: ChangeSet, cluster: LakestreamCluster, resources: Iterable[Resource | Invalid]
) -> tuple[dict[str, Declared[Any]], set[str]]:
    """Also gives the namespaces that are not allowed. Their resources count as absent."""
    kinds: dict[str, Declared[Any]] = {kind: Declared() for kind in KINDS}
    disallowed = set()
    for resource in resources:
        key = resource.key
        declared = kinds[key.kind]
        if not cluster.allows(key.namespace):
            disallowed.add(key.namespace)
            message = f"{cluster.key} does not list {key.namespace} in allowedNamespaces"
            condition = Condition.at(Reason.NAMESPACE_NOT_ALLOWED, ("spec", "clusterRef"), message)
            changeset.conditions[key] = replace(condition, details={})
        elif resource.metadata.deletion_timestamp:
            if isinstance(resource, Resource):
                declared.deleting.append(resource)
        elif resource.suspended:
            declared.frozen[key.namespaced_name] = resource
        elif isinstance(resource, Invalid):
            declared.frozen[key.namespaced_name] = resource
            changeset.conditions[key] = invalid(resource)
        else:
            declared.active[key.namespaced_name] = resource
    return kinds, disallowed


def _await_engine(changeset: ChangeSet, cluster: LakestreamCluster) -> None:
    """The plan was made against an empty engine: only what is wrong in itself still stands."""
    message = f"Waiting for {cluster.key} to answer"
    waiting = Condition(Reason.CLUSTER_NOT_READY, message, provisional=True)
    standing = Reason.INVALID_SPEC, Reason.NAMESPACE_NOT_ALLOWED, Reason.SECRET_NOT_FOUND
    changeset.changes.clear()
    for key, condition in changeset.conditions.items():
        if condition.reason not in standing:
            changeset.conditions[key] = waiting


def _plan_settings(changeset: ChangeSet, cluster: LakestreamCluster) -> Condition:
    spec, current = cluster.spec, changeset.draft.settings
    given = spec.default_materialization
    default, error = convert.declared_policy(given) if given else None, None
    try:
        if default:
            check_baseline(changeset.draft, default, None, ("spec", "defaultMaterialization"))
    except SpecRejected as rejected:
        default, error = current.materialization, rejected.condition
    wanted = structs.replace(
        current,
        namespace=cluster.metadata.namespace,
        auto_create_topics=spec.kafka.auto_create_topics,
        default_partitions=spec.kafka.default_partitions,
        gc_paused=spec.gc.paused,
        materialization=default,
    )
    fields = unknown_fields.differing(current, wanted)
    outcome = changeset.propose(admin.SetSettings(wanted, fields)) if fields else READY
    return error or outcome


def _plan_catalogs(
    changeset: ChangeSet,
    cluster: LakestreamCluster,
    catalogs: Declared[TableCatalog],
    secrets: Secrets,
) -> dict[str, dict[str, str] | None]:
    home = cluster.metadata.namespace
    values: dict[str, dict[str, str] | None] = {
        name: None for namespace, name in (*catalogs.frozen, *catalogs.active) if namespace == home
    }
    for (_, name), resource in catalogs.active.items():
        try:
            wanted, values[name] = convert.declared_catalog(resource, secrets)
        except SpecRejected as rejected:
            changeset.conditions[resource.key] = rejected.condition
            continue
        status = changeset.report.catalog_statuses.get(name)
        adopted = name in changeset.draft.settings.declared_catalogs
        if not adopted or wanted != changeset.draft.table_catalogs.get(name):
            condition = changeset.propose(admin.SetTableCatalog(name, wanted))
        elif status and not status.reachable:
            condition = Condition(Reason.CATALOG_UNREACHABLE, status.message)
        elif status is None and (wanted.connection or wanted.secret_keys):
            condition = Condition(Reason.CHECKING_CATALOG, "Waiting for a compactor to reach it")
        else:
            condition = READY
        changeset.conditions[resource.key] = condition
    for name in changeset.report.catalog.settings.declared_catalogs:
        if name not in values and not _keeps_out_of_tables(changeset.draft, name):
            changeset.propose(admin.SetTableCatalog(name, None))
    return {name: hidden for name, hidden in values.items() if hidden != {}}


def _keeps_out_of_tables(catalog: Catalog, name: str) -> bool:
    """A NONE catalog outlasts its resource while a policy names it, or that would be no opt-out."""
    known = catalog.table_catalogs.get(name)
    if known is None or known.type != CatalogType.NONE:
        return False
    policies = (
        catalog.settings.materialization,
        *(namespace.materialization for namespace in catalog.namespaces.values()),
        *(stream.policy for stream in catalog.streams.values()),
    )
    return any(policy and policy.catalog_ref == name for policy in policies)


def _plan_users(
    changeset: ChangeSet,
    cluster: LakestreamCluster,
    declared: Declared[StreamUser],
    secrets: Secrets,
) -> None:
    known, ready = changeset.report.catalog.users, READY
    if cluster.spec.security.authentication == "NONE":
        message = f"The login is kept, but {cluster.key} lets anyone in: it has no authentication"
        ready = replace(READY, message=message)
    for resource in declared.active.values():
        name, current = resource.username, known.get(resource.username)
        error = None
        try:
            verifier = convert.declared_verifier(
                resource, secrets, changeset.report.known.cluster_id
            )
        except SpecRejected as rejected:
            if current is None:
                changeset.conditions[resource.key] = rejected.condition
                continue
            # The last password stays, but access can still be taken away.
            verifier, error = current.verifier, rejected.condition
        rules = convert.declared_rules(resource)
        wanted = users.User(name, resource.metadata.namespace, verifier, rules)
        outcome = ready if wanted == current else changeset.propose(admin.SetUser(name, wanted))
        details = {"username": name, "secretName": resource.secret_name}
        changeset.conditions[resource.key] = replace(error or outcome, details=details)
    for name, user in known.items():
        resource_name = user.namespace, name.removeprefix(f"{user.namespace}.")
        if resource_name not in declared and user.namespace not in changeset.unseen:
            changeset.propose(admin.SetUser(name, None))
