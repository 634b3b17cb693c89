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
from lakestream_operator.plan.conditions import Health, Reason, SpecRejected, Verdict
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
    # For each resource that is neither suspended nor on its way out. The cluster's own verdict
    # covers only its settings in the engine.
    verdicts: dict[Key, Verdict]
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
        edit = ChangeSet(known, self._unseen(cluster, known.catalog))
        kinds, turned_away = _sort(edit, cluster, resources)
        catalogs: Declared[TableCatalog] = kinds[TableCatalog.kind]
        policies: Declared[MaterializationPolicy] = kinds[MaterializationPolicy.kind]

        catalog_secrets = _plan_catalogs(edit, cluster, catalogs, secrets)
        _plan_users(edit, cluster, kinds[StreamUser.kind], secrets)
        if not cluster.suspended:
            edit.verdicts[cluster.key] = _plan_settings(edit, cluster)
        kept = plan_baselines(edit, cluster, policies, turned_away)
        overridable = {
            name: catalog.spec.allowed_overrides
            for (namespace, name), catalog in (catalogs.held | catalogs.active).items()
            if isinstance(catalog, TableCatalog) and namespace == cluster.metadata.namespace
        }
        finalizers = self._streams.plan(edit, kinds[Stream.kind], policies, overridable)
        add_table_states(edit, policies)
        for key, reason in kept.items():
            if (verdict := edit.verdicts.get(key)) and verdict.health is Health.READY:
                # One tenant's slip does not make the cluster unready.
                said = replace(verdict, message=reason.message) if key == cluster.key else reason
                edit.verdicts[key] = replace(said, details=verdict.details)
        add_notices(edit, cluster.key)

        if report is None:
            _await_engine(edit, cluster)
            leaving = kinds[Stream.kind].deleting
            finalizers |= {
                s.key for s in leaving if s.spec.deletion_policy == "Delete" and not s.suspended
            }
        release = edit.report.release
        return EnginePlan(edit.changes, edit.verdicts, catalog_secrets, finalizers, release)

    def _unseen(self, cluster: LakestreamCluster, catalog: Catalog) -> set[str]:
        if not self._watched:
            return set()
        names = {*catalog.namespaces, *(user.namespace for user in catalog.users.values())}
        return {name for name in names if name not in self._watched and cluster.allows(name)}


def without_cluster(resource: Resource | Invalid) -> Verdict:
    message = f"{resource.cluster_key} does not exist"
    return replace(
        Verdict.at(Reason.CLUSTER_NOT_FOUND, ("spec", "clusterRef"), message), details={}
    )


def invalid(resource: Invalid) -> Verdict:
    return Verdict.about(Reason.INVALID_SPEC, *resource.problems)


def _sort(
    edit: ChangeSet, cluster: LakestreamCluster, resources: Iterable[Resource | Invalid]
) -> tuple[dict[str, Declared[Any]], set[str]]:
    """Also gives the namespaces that are not allowed. Their resources count as absent."""
    kinds: dict[str, Declared[Any]] = {kind: Declared() for kind in KINDS}
    turned_away = set()
    for resource in resources:
        key = resource.key
        declared = kinds[key.kind]
        if not cluster.allows(key.namespace):
            turned_away.add(key.namespace)
            message = f"{cluster.key} does not list {key.namespace} in allowedNamespaces"
            verdict = Verdict.at(Reason.NAMESPACE_NOT_ALLOWED, ("spec", "clusterRef"), message)
            edit.verdicts[key] = replace(verdict, details={})
        elif resource.metadata.deletion_timestamp:
            if isinstance(resource, Resource):
                declared.deleting.append(resource)
        elif resource.suspended:
            declared.held[key[1:]] = resource
        elif isinstance(resource, Invalid):
            declared.held[key[1:]] = resource
            edit.verdicts[key] = invalid(resource)
        else:
            declared.active[key[1:]] = resource
    return kinds, turned_away


def _await_engine(edit: ChangeSet, cluster: LakestreamCluster) -> None:
    """The plan was made against an empty engine: only what is wrong in itself still stands."""
    message = f"Waiting for {cluster.key} to answer"
    waiting = Verdict(Reason.CLUSTER_NOT_READY, message, provisional=True)
    standing = Reason.INVALID_SPEC, Reason.NAMESPACE_NOT_ALLOWED, Reason.SECRET_NOT_FOUND
    edit.changes.clear()
    for key, verdict in edit.verdicts.items():
        if verdict.reason not in standing:
            edit.verdicts[key] = waiting


def _plan_settings(edit: ChangeSet, cluster: LakestreamCluster) -> Verdict:
    spec, current = cluster.spec, edit.draft.settings
    given = spec.default_materialization
    default, objection = convert.declared_policy(given) if given else None, None
    try:
        if default:
            check_baseline(edit.draft, default, None, ("spec", "defaultMaterialization"))
    except SpecRejected as problem:
        default, objection = current.materialization, problem.verdict
    wanted = structs.replace(
        current,
        namespace=cluster.metadata.namespace,
        auto_create_topics=spec.kafka.auto_create_topics,
        default_partitions=spec.kafka.default_partitions,
        gc_paused=spec.gc.paused,
        materialization=default,
    )
    fields = unknown_fields.differing(current, wanted)
    outcome = edit.make(admin.SetSettings(wanted, fields)) if fields else READY
    return objection or outcome


def _plan_catalogs(
    edit: ChangeSet, cluster: LakestreamCluster, catalogs: Declared[TableCatalog], secrets: Secrets
) -> dict[str, dict[str, str] | None]:
    home = cluster.metadata.namespace
    values: dict[str, dict[str, str] | None] = {
        name: None for namespace, name in (*catalogs.held, *catalogs.active) if namespace == home
    }
    for (_, name), resource in catalogs.active.items():
        try:
            wanted, values[name] = convert.declared_catalog(resource, secrets)
        except SpecRejected as problem:
            edit.verdicts[resource.key] = problem.verdict
            continue
        status = edit.report.catalog_statuses.get(name)
        adopted = name in edit.draft.settings.declared_catalogs
        if not adopted or wanted != edit.draft.table_catalogs.get(name):
            verdict = edit.make(admin.SetTableCatalog(name, wanted))
        elif status and not status.reachable:
            verdict = Verdict(Reason.CATALOG_UNREACHABLE, status.message)
        elif status is None and (wanted.connection or wanted.secret_keys):
            verdict = Verdict(Reason.CHECKING_CATALOG, "Waiting for a compactor to reach it")
        else:
            verdict = READY
        edit.verdicts[resource.key] = verdict
    for name in edit.report.catalog.settings.declared_catalogs:
        if name not in values and not _keeps_out_of_tables(edit.draft, name):
            edit.make(admin.SetTableCatalog(name, None))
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
    edit: ChangeSet, cluster: LakestreamCluster, declared: Declared[StreamUser], secrets: Secrets
) -> None:
    known, ready = edit.report.catalog.users, READY
    if cluster.spec.security.authentication == "NONE":
        message = f"The login is kept, but {cluster.key} lets anyone in: it has no authentication"
        ready = replace(READY, message=message)
    for resource in declared.active.values():
        name, current = resource.username, known.get(resource.username)
        objection = None
        try:
            verifier = convert.declared_verifier(resource, secrets, edit.report.known.cluster_id)
        except SpecRejected as problem:
            if current is None:
                edit.verdicts[resource.key] = problem.verdict
                continue
            # The last password stays, but access can still be taken away.
            verifier, objection = current.verifier, problem.verdict
        rules = convert.declared_rules(resource)
        wanted = users.User(name, resource.metadata.namespace, verifier, rules)
        outcome = ready if wanted == current else edit.make(admin.SetUser(name, wanted))
        details = {"username": name, "secretName": resource.secret_name}
        edit.verdicts[resource.key] = replace(objection or outcome, details=details)
    for name, user in known.items():
        resource_name = user.namespace, name.removeprefix(f"{user.namespace}.")
        if resource_name not in declared and user.namespace not in edit.unseen:
            edit.make(admin.SetUser(name, None))
