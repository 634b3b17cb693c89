"""Plans the changes that give an engine what its cluster's resources declare, one kind at a time.

The engine's catalog is the only memory: it records which resource owns what, and each last good
state. So a plan is the same after a restart of the operator, in `dev` and in `validate`.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from lakestream.api import admin
from lakestream_operator.plan.conditions import Condition
from lakestream_operator.plan.engine import (
    baselines,
    catalogs,
    notices,
    settings,
    streams,
    table_states,
    users,
)
from lakestream_operator.plan.engine.changeset import ChangeSet
from lakestream_operator.plan.engine.convert import Secrets
from lakestream_operator.plan.engine.declared import by_kind
from lakestream_operator.plan.engine.mirrors import note_mirrored_streams, plan_mirrors
from lakestream_operator.resources import Key, LakestreamCluster, Parsed


@dataclass(frozen=True)
class EnginePlan:
    """The changes to send to an engine, and what follows from them for Kubernetes."""

    changes: list[admin.Change]
    # For each resource that is neither suspended nor on its way out. The cluster's own condition
    # covers only its settings in the engine.
    conditions: dict[Key, Condition]
    # The compactor's secret connection values, by catalog. None: keep the ones it has.
    catalog_secrets: dict[str, dict[str, str] | None] = field(repr=False)
    # The Streams that must hold the finalizer now.
    finalizers: set[Key]
    # Each mirror's secret values. None: keep the ones it has.
    mirror_secrets: dict[str, dict[str, str] | None] = field(repr=False)


class Planner:
    """Plans for one cluster. It remembers only what spares it work on unchanged objects."""

    def __init__(self, watched: Collection[str] = ()) -> None:
        """`watched` are the only namespaces whose resources it is shown. Empty means all."""
        self._watched = watched
        self._memory = streams.Memory()

    def plan(
        self,
        cluster: LakestreamCluster,
        resources: Iterable[Parsed],
        secrets: Secrets,
        report: admin.Report | None,
    ) -> EnginePlan:
        """Compares the resources with `report`, which is None until the engine has answered."""
        changeset = ChangeSet(cluster, report or admin.Report(), self._watched)
        kinds, disallowed = by_kind(changeset, resources)
        declared_policies = kinds["MaterializationPolicy"]

        # Each step is checked against the changes before it: a policy needs its catalog, say.
        catalog_secrets = catalogs.plan_catalogs(changeset, kinds["TableCatalog"], secrets)
        users.plan_users(changeset, kinds["StreamUser"], secrets)
        if not cluster.suspended:
            changeset.conditions[cluster.key] = settings.plan_settings(changeset)
        kept = baselines.plan_baselines(changeset, declared_policies, disallowed)
        overrides = catalogs.allowed_overrides(kinds["TableCatalog"], cluster.metadata.namespace)
        topics = streams.StreamPlanner(changeset, kinds["Stream"], declared_policies, overrides)
        finalizers, self._memory = topics.plan(self._memory), topics.memory

        table_states.add_table_states(changeset, declared_policies)
        baselines.add_kept_baselines(changeset, kept)
        notices.add_notices(changeset)
        mirror_secrets = plan_mirrors(changeset, kinds["StreamMirror"], secrets)
        note_mirrored_streams(changeset)
        if report is None:
            changeset.await_engine()
            finalizers |= {s.key for s in kinds["Stream"].deleting if streams.erases_topic(s)}
        return EnginePlan(
            changeset.changes, changeset.conditions, catalog_secrets, finalizers, mirror_secrets
        )
