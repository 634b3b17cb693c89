"""Plans the engine's logins from the StreamUsers."""

from dataclasses import replace

from lakestream.api import admin, users
from lakestream_operator.plan.conditions import Condition, SpecRejected
from lakestream_operator.plan.engine import convert
from lakestream_operator.plan.engine.changeset import READY, ChangeSet
from lakestream_operator.plan.engine.convert import Secrets
from lakestream_operator.plan.engine.declared import Declared
from lakestream_operator.plan.engine.usernames import assign_usernames, holder_of, is_left_alone
from lakestream_operator.resources import StreamUser


def plan_users(changeset: ChangeSet, declared: Declared[StreamUser], secrets: Secrets) -> None:
    """Sets the login of each StreamUser, and removes each login that none declares."""
    cluster, known, ready = changeset.cluster, changeset.report.catalog.users, READY
    if cluster.spec.security.authentication == "NONE":
        message = f"The login is kept, but {cluster.key} lets anyone in: it has no authentication"
        ready = replace(READY, message=message)
    entitled, held = assign_usernames(changeset, declared), {}
    for name, resource in entitled.items():
        current = known.get(name)
        if current and holder_of(current) != resource.key.namespaced_name:
            current = None  # Another resource's password is never inherited.
        held[resource.key] = current is not None
        changeset.conditions[resource.key] = _set(
            changeset, resource, name, current, secrets, ready
        )
    for name, user in known.items():
        if name in entitled:
            # A new holder that has no password yet ends the former one's login all the same.
            if holder_of(changeset.draft.users[name]) != entitled[name].key.namespaced_name:
                changeset.propose(admin.SetUser(name, None))
        elif (renamed := declared.active.get(holder_of(user))) and not held.get(renamed.key):
            # The former name serves until the engine has the new one, which may be refused.
            _set(changeset, renamed, name, user, secrets, ready)
        elif not is_left_alone(user, changeset, declared):
            changeset.propose(admin.SetUser(name, None))


def _set(
    changeset: ChangeSet,
    resource: StreamUser,
    name: str,
    current: users.User | None,
    secrets: Secrets,
    ready: Condition,
) -> Condition:
    cluster_id, error = changeset.report.known.cluster_id, None
    try:
        verifier = convert.declared_verifier(resource, name, secrets, cluster_id)
    except SpecRejected as rejected:
        if current is None:
            return rejected.condition
        # The last password stays, but access can still be taken away.
        verifier, error = current.verifier, rejected.condition
    rules = convert.declared_rules(resource)
    owner = "" if name == resource.default_username else resource.metadata.name
    wanted = users.User(name, resource.metadata.namespace, verifier, rules, owner)
    outcome = ready if wanted == current else changeset.propose(admin.SetUser(name, wanted))
    return replace(error or outcome, details={"username": name, "secretName": resource.secret_name})
