"""Decides which StreamUser gets each user name.

`<namespace>.<name>` always goes to the StreamUser of that namespace and name, so nobody can
pre-empt it. Any other name stays with the resource that has it, and a free one goes to the oldest.
"""

from collections import defaultdict
from dataclasses import replace

from lakestream.api.users import User
from lakestream_operator.plan.conditions import Condition, Reason
from lakestream_operator.plan.engine.changeset import ChangeSet
from lakestream_operator.plan.engine.declared import Declared, seniority
from lakestream_operator.resources import StreamUser


def holder_of(user: User) -> tuple[str, str]:
    """The namespace and name of the StreamUser that declared the login."""
    return user.namespace, user.owner or user.name.removeprefix(f"{user.namespace}.")


def is_left_alone(user: User, changeset: ChangeSet, declared: Declared[StreamUser]) -> bool:
    """Whether the login's resource is suspended, invalid or out of the operator's sight."""
    return holder_of(user) in declared.frozen or user.namespace in changeset.unseen


def assign_usernames(changeset: ChangeSet, declared: Declared[StreamUser]) -> dict[str, StreamUser]:
    """The active StreamUser that gets each name. The others get a conflict condition."""
    claims: dict[str, list[StreamUser]] = defaultdict(list)
    for resource in declared.active.values():
        claims[resource.username].append(resource)
    tenants, entitled = _tenants(changeset, declared), {}
    for name, rivals in claims.items():
        prefix, dot, _ = name.partition(".")
        home = prefix if dot and prefix in tenants else None
        current = changeset.report.catalog.users.get(name)
        holder = holder_of(current) if current else None
        ranked = [r for r in rivals if r.default_username == name]
        ranked += [r for r in rivals if r.key.namespaced_name == holder]
        if not (current and is_left_alone(current, changeset, declared)):
            eligible = (r for r in rivals if home in (None, r.metadata.namespace))
            ranked += sorted(eligible, key=seniority)
        if ranked:
            entitled[name], holder = ranked[0], ranked[0].key.namespaced_name
        for loser in rivals:
            if loser is not entitled.get(name):
                changeset.conditions[loser.key] = _conflict(loser, home, holder)
    return entitled


def _tenants(changeset: ChangeSet, declared: Declared[StreamUser]) -> set[str]:
    """The namespaces that the cluster names, or that have anything in it."""
    cluster, catalog = changeset.cluster, changeset.report.catalog
    return {
        cluster.metadata.namespace,
        *cluster.spec.allowed_namespaces,
        *catalog.namespaces,
        *(user.namespace for user in catalog.users.values()),
        *(namespace for namespace, _ in (*declared.active, *declared.frozen)),
    }


def _conflict(loser: StreamUser, home: str | None, holder: tuple[str, str] | None) -> Condition:
    if home not in (None, loser.metadata.namespace):
        cause = f"names that begin with {home}. belong to namespace {home}"
    elif holder and holder[0] == loser.metadata.namespace:
        cause = f"user {loser.username} belongs to StreamUser {holder[1]}"
    else:
        cause = f"user {loser.username} belongs to another namespace"
    message = f"{cause}; choose another username"
    return replace(
        Condition.at(Reason.USERNAME_CONFLICT, ("spec", "username"), message), details={}
    )
