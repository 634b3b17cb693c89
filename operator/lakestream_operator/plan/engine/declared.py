"""Groups a cluster's resources by kind and by state, and settles which of two rivals wins."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Generic, TypeVar

from lakestream_operator.plan.conditions import Condition, Reason, invalid
from lakestream_operator.plan.engine.changeset import ChangeSet
from lakestream_operator.resources import KINDS, Invalid, Key, Parsed, Resource

_R = TypeVar("_R", bound=Resource)


class Declared(Generic[_R]):
    """The resources of one kind, by their state and then by namespace and name."""

    def __init__(self) -> None:
        self.active: dict[tuple[str, str], _R] = {}
        # Suspended or invalid: what they have declared before stays as it is.
        self.frozen: dict[tuple[str, str], _R | Invalid] = {}
        self.deleting: list[_R] = []

    def __contains__(self, name: tuple[str, str]) -> bool:
        return name in self.active or name in self.frozen


def by_kind(
    changeset: ChangeSet, resources: Iterable[Parsed]
) -> tuple[dict[str, Declared[Any]], set[str]]:
    """Groups the resources by kind, and gives invalid and disallowed ones their conditions.

    Also returns the namespaces that the cluster does not allow. Their resources count as absent.
    """
    kinds: dict[str, Declared[Any]] = {kind: Declared() for kind in KINDS}
    cluster, disallowed = changeset.cluster, set()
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


def winner_among(claims: list[_R], holder: str, holder_is_frozen: bool) -> _R | None:
    """The claim called `holder` keeps its place, even while frozen. Else the oldest gets it."""
    winner = next((claim for claim in claims if claim.metadata.name == holder), None)
    return winner or (None if holder_is_frozen else min(claims, key=seniority, default=None))


def seniority(resource: Resource) -> tuple[str, str, Key]:
    """The sort key for age. Creation times are whole seconds and often tie, so more follows."""
    return resource.metadata.creation_timestamp, resource.metadata.uid, resource.key


def invalid_transforms(policies: Declared[_R]) -> dict[tuple[str, str], str]:
    """Names the invalid policies that have a transform, by namespace and `Invalid.transforms`."""
    return {
        (namespace, policy.transforms): name
        for (namespace, name), policy in sorted(policies.frozen.items(), key=lambda each: each[0])
        if isinstance(policy, Invalid) and policy.transforms is not None
    }
