"""Collects one pass's changes to an engine, and tries each on a copy of its catalog."""

from collections.abc import Collection

from lakestream.api import admin
from lakestream.api.catalog import Draft
from lakestream_operator.plan.conditions import Condition, Reason
from lakestream_operator.resources import Key, LakestreamCluster

READY = Condition(Reason.APPLIED, "The cluster has this resource as it is declared")
APPLYING = Condition(Reason.APPLYING, "Waiting for the cluster to take the change")


class ChangeSet:
    """The changes and the conditions that the steps of a plan have arrived at so far."""

    def __init__(
        self, cluster: LakestreamCluster, report: admin.Report, watched: Collection[str]
    ) -> None:
        self.cluster, self.report = cluster, report
        # The allowed namespaces that the operator does not watch. What they once declared stays.
        self.unseen: set[str] = set()
        if watched:
            catalog = report.catalog
            names = {*catalog.namespaces, *(user.namespace for user in catalog.users.values())}
            self.unseen = {name for name in names if name not in watched and cluster.allows(name)}
        # The catalog as it will be once `changes` are applied.
        self.draft = Draft(report.catalog)
        self.changes: list[admin.Change] = []
        self.conditions: dict[Key, Condition] = {}

    def propose(self, change: admin.Change) -> Condition:
        """Adds a change, unless the engine has just refused it or would. Says which happened."""
        refusal = self.report.refusal_of(change) or admin.apply(self.draft, change)
        if refusal is None:
            self.changes.append(change)
            return APPLYING
        return _condition_of(refusal)

    def await_engine(self) -> None:
        """Voids a plan that was made without a report, but for faults that no engine would mend."""
        message = f"Waiting for {self.cluster.key} to answer"
        waiting = Condition(Reason.CLUSTER_NOT_READY, message, provisional=True)
        certain = Reason.INVALID_SPEC, Reason.NAMESPACE_NOT_ALLOWED, Reason.SECRET_NOT_FOUND
        self.changes.clear()
        for key, condition in self.conditions.items():
            if condition.reason not in certain:
                self.conditions[key] = waiting


def _condition_of(refusal: admin.Refusal) -> Condition:
    if refusal.kind == admin.UNSUPPORTED:
        message = f"{refusal.message}; upgrade the cluster's image"
        return Condition.at(Reason.BROKER_TOO_OLD, (), message)
    if refusal.kind == admin.SCHEMA:
        reason = Reason.REGISTRY_UNAVAILABLE if refusal.retriable else Reason.SCHEMA_REFUSED
        return Condition.at(reason, ("spec", "schema", "definition"), refusal.message)
    reason = Reason.APPLYING if refusal.retriable else Reason.CHANGE_REFUSED
    return Condition.at(reason, (), refusal.message)
