"""Raises a cluster's format before it stores what an older release would ignore."""

import sqlalchemy as sa

from lakestream.api.catalog import Changes
from lakestream.api.errors import OlderProcesses
from lakestream.api.mirrors import Mirror
from lakestream.api.policy import MaterializationPolicy, Transform
from lakestream.api.streams import ClusterSettings, Namespace, Stream
from lakestream.api.topics import MAX_DECOMPRESSED
from lakestream.metadata.cluster import processes
from lakestream.metadata.schema import cluster


def needed_for(changes: Changes) -> int:
    """The lowest format in which every process acts on these catalog entries."""
    for entry in changes.values():
        if isinstance(entry, Mirror):
            return 2
        if isinstance(entry, Stream) and (
            entry.holds
            or entry.confinement
            or entry.deferred
            or entry.former_schemas
            or entry.redrives
            or entry.additional
            or entry.kept_transforms
        ):
            return 2
        if isinstance(entry, Stream) and MAX_DECOMPRESSED in entry.config:
            return 2
        baseline = entry.materialization if isinstance(entry, Namespace | ClusterSettings) else None
        policy = entry.policy if isinstance(entry, Stream) else baseline
        if (baseline and baseline.topics) or (policy and _shapes_columns(policy)):
            return 2
    return 1


def _shapes_columns(policy: MaterializationPolicy) -> bool:
    """Whether the policy asks for columns that a process of format 1 would not make."""
    nested_key = any("." in name for name in policy.primary_key or ())
    rescue = policy.evolution and policy.evolution.rescue
    partitions = (policy.table and policy.table.partition_by) or ()
    computed = any(part.transform == Transform.EXPRESSION for part in partitions)
    reshaped = policy.transform or policy.zero_copy or computed
    return bool(policy.columns or policy.default_schema_type or rescue or nested_key or reshaped)


def require(connection: sa.Connection, number: int) -> None:
    """Raises the cluster's format to `number`. Refuses while a live process cannot read that."""
    if connection.execute(sa.select(cluster.c.format)).scalar_one() >= number:
        return
    older = {
        f"broker {process.broker_id}" if process.role == "broker" else f"a {process.role}"
        for process in processes.live(connection)
        if process.format < number
    }
    if older:
        raise OlderProcesses(
            f"the change needs format {number}, and these still run an older release: "
            f"{', '.join(sorted(older))}"
        )
    connection.execute(cluster.update().values(format=number))
