"""Applies resources to an empty engine that exists only in memory, to see what they come to."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import msgspec

from lakestream.api import admin, column_rules
from lakestream.api.capabilities import Refusal
from lakestream.api.catalog import Draft
from lakestream.api.errors import LakestreamError
from lakestream.api.status import CatalogStatus
from lakestream.api.tables import MAIN, DeclaredTable, tables_of
from lakestream_operator.plan.conditions import Condition, Health, Reason, invalid, without_cluster
from lakestream_operator.plan.engine.convert import fields_refused, owner_of
from lakestream_operator.plan.engine.planner import Planner
from lakestream_operator.plan.engine.policies import partitions_refused, reads_envelopes
from lakestream_operator.plan.workloads.mirrors import unfit_for
from lakestream_operator.resources import (
    Invalid,
    MaterializationPolicy,
    Parsed,
    Stream,
    StreamMirror,
    TableCatalog,
)
from lakestream_operator.resources.base import Key, Metadata
from lakestream_operator.resources.cluster import ClusterSpec, Kafka, LakestreamCluster


@dataclass
class DryRun:
    """The resources that would not be Ready, and the table that each Stream would get."""

    problems: dict[Key, Condition] = field(default_factory=dict)
    tables: dict[Key, str | None] = field(default_factory=dict)  # Of each Stream that has a topic.
    declared: dict[Key, list[DeclaredTable]] = field(default_factory=dict)  # Additional ones too.


def open_cluster(resources: Iterable[Parsed], namespace: str) -> LakestreamCluster:
    """A stand-in for a missing LakestreamCluster: it allows every namespace, and creates topics."""
    catalogs_first = sorted(
        resources, key=lambda r: r.key.kind not in (TableCatalog.kind, StreamMirror.kind)
    )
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
            for mirror in members[key]:
                if isinstance(mirror, StreamMirror) and (unfit := unfit_for(cluster, mirror)):
                    result.problems.setdefault(mirror.key, unfit)
        else:
            _run_cluster(result, open_cluster([], key.namespace), members[key])
    return result


def _run_cluster(result: DryRun, cluster: LakestreamCluster, members: list[Parsed]) -> None:
    planner, report = Planner(), admin.Report()
    while (plan := planner.plan(cluster, members, None, report)).changes:
        report = _after(report, plan.changes)
    for key, condition in plan.conditions.items():
        # Only a running mirror could say more of itself.
        if (
            condition.health is not Health.READY
            and condition.reason is not Reason.MIRROR_NOT_RUNNING
        ):
            result.problems.setdefault(key, condition)
    for resource in members:
        planned = plan.conditions.get(resource.key)
        if isinstance(resource, Stream) and planned and planned.details:
            stream = report.catalog.topics[resource.topic]
            tables = result.declared[resource.key] = tables_of(report.catalog, stream)
            main = (table.resolution.full_name for table in tables if table.policy_name == MAIN)
            result.tables[resource.key] = next(main, None)
            for table in tables if stream.schema.definition else ():
                for key, condition in _misdeclared(resource.key, table):
                    result.problems.setdefault(key, condition)


def _misdeclared(key: Key, table: DeclaredTable) -> Iterator[tuple[Key, Condition]]:
    """Names the fields of the policy that do not suit the schema which the Stream declares."""
    from lakestream.tables.transforms import checking
    from lakestream_operator.plan.declared_types import declared_row, declared_type

    stream, policy = table.stream, table.resolution.policy
    row, own = declared_row(stream.schema, reads_envelopes(policy)), stream.policy
    own_key = Key(
        MaterializationPolicy.kind, stream.namespace, table.policy_name or owner_of(stream).policy
    )
    problems = checking.problems(policy, row)
    partitions = [each for each in problems if each[0].startswith("table.")]
    if not policy.adopt_existing:
        partitions += column_rules.misdeclared_partitions(policy, partial(declared_type, row))
    if partitions:
        yield (
            own_key if own else key,
            partitions_refused(own, map(Refusal._make, partitions)).condition,
        )
    refusals = [Refusal._make(each) for each in problems if each not in partitions]
    if own and own.transform and (mine := [r for r in refusals if r.field.startswith("transform")]):
        yield own_key, fields_refused(("spec",), mine).condition
    elif refusals:
        message = "; ".join(f"the baseline's {r}".replace("inherited ", "", 1) for r in refusals)
        yield key, Condition.at(Reason.FIELD_REFUSED, ("spec", "schema"), message)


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
