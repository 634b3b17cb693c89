"""Applies resources to an empty engine that exists only in memory, to see what they come to."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import msgspec

from lakestream.api import admin, column_rules, streams
from lakestream.api.capabilities import Refusal
from lakestream.api.catalog import Catalog, Draft
from lakestream.api.errors import InvalidArgument, LakestreamError
from lakestream.api.policy import MaterializationPolicy as Policy
from lakestream.api.status import CatalogStatus
from lakestream.api.tables import MAIN, views
from lakestream_operator.plan.conditions import Condition, Health, invalid, without_cluster
from lakestream_operator.plan.engine.convert import owner_of
from lakestream_operator.plan.engine.planner import Planner
from lakestream_operator.plan.engine.policies import partitions_refused, reads_envelopes
from lakestream_operator.resources import (
    Invalid,
    MaterializationPolicy,
    Parsed,
    Stream,
    TableCatalog,
)
from lakestream_operator.resources.base import Key, Metadata
from lakestream_operator.resources.cluster import ClusterSpec, Kafka, LakestreamCluster


@dataclass
class DryRun:
    """The resources that would not be Ready, and the table that each Stream would get."""

    problems: dict[Key, Condition] = field(default_factory=dict)
    tables: dict[Key, str | None] = field(default_factory=dict)  # Of each Stream that has a topic.
    additional: dict[Key, dict[str, str]] = field(default_factory=dict)  # Then by policy name.


def open_cluster(resources: Iterable[Parsed], namespace: str) -> LakestreamCluster:
    """A stand-in for a missing LakestreamCluster: it allows every namespace, and creates topics."""
    catalogs_first = sorted(resources, key=lambda r: r.key.kind != TableCatalog.kind)
    homes = (resource.cluster_key.namespace for resource in catalogs_first)
    return LakestreamCluster.model_construct(
        metadata=Metadata.model_construct(name="dev", namespace=next(homes, namespace)),
        spec=ClusterSpec.model_construct(
            allowed_namespaces=("*",), kafka=Kafka.model_construct(auto_create_topics=True)
        ),
    )


def dry_run(resources: Iterable[Parsed]) -> DryRun:
    """Plans every cluster. Secrets are taken to exist, and so is a cluster if none is declared."""
    result = DryRun()
    clusters: dict[Key, Parsed] = {}
    members: dict[Key, list[Parsed]] = defaultdict(list)
    for resource in resources:
        if isinstance(resource, Invalid):
            result.problems[resource.key] = invalid(resource)
        elif resource.suspended:
            resource = resource.with_spec(suspend=False)  # It is checked as if it were active.
        if resource.key.kind == LakestreamCluster.kind:
            clusters[resource.key] = resource
        else:
            members[resource.cluster_key].append(resource)
    for key in {*clusters, *members}:
        cluster = clusters.get(key)
        if cluster is None and clusters:
            for resource in members[key]:
                result.problems.setdefault(resource.key, without_cluster(resource))
        elif isinstance(cluster, LakestreamCluster):
            _run_cluster(result, cluster, members[key])
        else:
            _run_cluster(result, open_cluster([], key.namespace), members[key])
    return result


def _run_cluster(result: DryRun, cluster: LakestreamCluster, members: list[Parsed]) -> None:
    planner, report = Planner(), admin.Report()
    while (plan := planner.plan(cluster, members, None, report)).changes:
        report = _after(report, plan.changes)
    for key, condition in plan.conditions.items():
        if condition.health is not Health.READY:
            result.problems.setdefault(key, condition)
    for resource in members:
        planned = plan.conditions.get(resource.key)
        if isinstance(resource, Stream) and planned and planned.details:
            stream = report.catalog.topics[resource.topic]
            for name, view in views(stream).items():
                _run_table(result, report.catalog, resource.key, name, view)


def _run_table(
    result: DryRun, catalog: Catalog, key: Key, policy_name: str, stream: streams.Stream
) -> None:
    """Notes and checks one table of the Stream `key`. `stream` is as that table sees it."""
    try:
        resolved = catalog.resolve(stream)
    except InvalidArgument:
        return
    table = resolved.full_name if resolved and resolved.catalog.type != "NONE" else None
    if policy_name == MAIN:
        result.tables[key] = table
    elif table:
        result.additional.setdefault(key, {})[policy_name] = table
    if resolved and (refusals := _misdeclared(stream, resolved.policy)):
        name = policy_name or owner_of(stream).policy
        own = Key(MaterializationPolicy.kind, stream.namespace, name)
        condition = partitions_refused(stream.policy, refusals).condition
        result.problems.setdefault(own if stream.policy else key, condition)


def _misdeclared(stream: streams.Stream, policy: Policy) -> list[Refusal]:
    if not stream.schema.definition or policy.adopt_existing:
        return []
    from lakestream_operator.plan.declared_types import declared_type

    type_of = partial(declared_type, stream.schema, reads_envelopes(policy))
    return list(map(Refusal._make, column_rules.misdeclared_partitions(policy, type_of)))


def _after(report: admin.Report, changes: list[admin.Change]) -> admin.Report:
    draft, refusals = Draft(report.catalog), dict(report.refusals)
    for change in changes:
        if refusal := _schema_refusal(change) or admin.apply(draft, change):
            refusals[msgspec.json.encode(change)] = refusal
    reachable = dict.fromkeys(draft.table_catalogs, CatalogStatus(reachable=True))
    return admin.Report(draft, catalog_statuses=reachable, refusals=refusals)


def _schema_refusal(change: admin.Change) -> admin.Refusal | None:
    if isinstance(change, admin.SetStream) and change.stream.schema.definition:
        from lakestream.schemas.definitions import check_definition

        try:
            check_definition(change.stream.schema.type, change.stream.schema.definition)
        except LakestreamError as error:
            return admin.Refusal.of(error, admin.SCHEMA)
    return None
