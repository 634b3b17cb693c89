"""One pass's changes to an engine, tried on a copy of its catalog as they are planned."""

from collections.abc import Collection, Iterable
from typing import Generic, TypeVar

from lakestream.api import admin
from lakestream.api.catalog import Draft
from lakestream_operator.plan.conditions import Condition, Reason
from lakestream_operator.resources import Invalid, Key, Resource

_R = TypeVar("_R", bound=Resource)

READY = Condition(Reason.APPLIED, "The cluster has this resource as it is declared")
APPLYING = Condition(Reason.APPLYING, "Waiting for the cluster to take the change")


class ChangeSet:
    def __init__(self, report: admin.Report, unseen: Collection[str] = ()) -> None:
        self.report = report
        # The namespaces whose resources cannot be seen. What they once declared stays.
        self.unseen = unseen
        # The catalog as it will be once `changes` are applied.
        self.draft = Draft(report.catalog)
        self.changes: list[admin.Change] = []
        self.conditions: dict[Key, Condition] = {}

    def propose(self, change: admin.Change) -> Condition:
        """Plans a change, unless the engine has just refused it or would."""
        refusal = self.report.refusal_of(change) or admin.apply(self.draft, change)
        if refusal is None:
            self.changes.append(change)
            return APPLYING
        return _condition_of(refusal)


def _condition_of(refusal: admin.Refusal) -> Condition:
    if refusal.kind == admin.UNSUPPORTED:
        message = f"{refusal.message}; upgrade the cluster's image"
        return Condition.at(Reason.BROKER_TOO_OLD, (), message)
    if refusal.kind == admin.SCHEMA:
        reason = Reason.REGISTRY_UNAVAILABLE if refusal.retriable else Reason.SCHEMA_REFUSED
        return Condition.at(reason, ("spec", "schema", "definition"), refusal.message)
    reason = Reason.APPLYING if refusal.retriable else Reason.CHANGE_REFUSED
    return Condition.at(reason, (), refusal.message)


class Declared(Generic[_R]):
    """The resources of one kind, by namespace and name."""

    def __init__(self) -> None:
        self.active: dict[tuple[str, str], _R] = {}
        # Suspended or invalid: what they have declared before stays as it is.
        self.frozen: dict[tuple[str, str], _R | Invalid] = {}
        self.deleting: list[_R] = []

    def __contains__(self, name: tuple[str, str]) -> bool:
        return name in self.active or name in self.frozen


def oldest(claims: Iterable[_R]) -> _R:
    """Who wins where there is no incumbent. Creation times are whole seconds, and often tie."""
    return min(claims, key=seniority)


def seniority(resource: Resource) -> tuple[str, str, Key]:
    return resource.metadata.creation_timestamp, resource.metadata.uid, resource.key
