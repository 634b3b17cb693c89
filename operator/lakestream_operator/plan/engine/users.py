"""Plans the engine's logins from the StreamUsers."""

from dataclasses import replace

from lakestream.api import admin, users
from lakestream_operator.plan.conditions import SpecRejected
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
    cluster_id = changeset.report.known.cluster_id
    entitled, kept = assign_usernames(changeset, declared), set()
    for name, resource in entitled.items():
        current, error = known.get(name), None
        if current and holder_of(current) != resource.key.namespaced_name:
            current = None  # Another resource's password is never inherited.
        try:
            verifier = convert.declared_verifier(resource, secrets, cluster_id)
        except SpecRejected as rejected:
            if current is None:
                changeset.conditions[resource.key] = rejected.condition
                continue
            # The last password stays, but access can still be taken away.
            verifier, error = current.verifier, rejected.condition
        rules = convert.declared_rules(resource)
        owner = "" if name == resource.default_username else resource.metadata.name
        wanted = users.User(name, resource.metadata.namespace, verifier, rules, owner)
        kept.add(name)
        outcome = ready if wanted == current else changeset.propose(admin.SetUser(name, wanted))
        details = {"username": name, "secretName": resource.secret_name}
        changeset.conditions[resource.key] = replace(error or outcome, details=details)
    for name, user in known.items():
        if name not in kept and (name in entitled or not is_left_alone(user, changeset, declared)):
            changeset.propose(admin.SetUser(name, None))
