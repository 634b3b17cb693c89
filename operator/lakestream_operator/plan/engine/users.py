"""Plans the engine's logins from the StreamUsers."""

from dataclasses import replace

from lakestream.api import admin, users
from lakestream_operator.plan.conditions import SpecRejected
from lakestream_operator.plan.engine import convert
from lakestream_operator.plan.engine.changeset import READY, ChangeSet
from lakestream_operator.plan.engine.convert import Secrets
from lakestream_operator.plan.engine.declared import Declared
from lakestream_operator.resources import StreamUser


def plan_users(changeset: ChangeSet, declared: Declared[StreamUser], secrets: Secrets) -> None:
    """Sets the login of each StreamUser, and removes each login whose resource is gone."""
    cluster, known, ready = changeset.cluster, changeset.report.catalog.users, READY
    if cluster.spec.security.authentication == "NONE":
        message = f"The login is kept, but {cluster.key} lets anyone in: it has no authentication"
        ready = replace(READY, message=message)
    cluster_id = changeset.report.known.cluster_id
    for resource in declared.active.values():
        name, current = resource.username, known.get(resource.username)
        error = None
        try:
            verifier = convert.declared_verifier(resource, secrets, cluster_id)
        except SpecRejected as rejected:
            if current is None:
                changeset.conditions[resource.key] = rejected.condition
                continue
            # The last password stays, but access can still be taken away.
            verifier, error = current.verifier, rejected.condition
        rules = convert.declared_rules(resource)
        wanted = users.User(name, resource.metadata.namespace, verifier, rules)
        outcome = ready if wanted == current else changeset.propose(admin.SetUser(name, wanted))
        details = {"username": name, "secretName": resource.secret_name}
        changeset.conditions[resource.key] = replace(error or outcome, details=details)
    for name, user in known.items():
        resource_name = user.namespace, name.removeprefix(f"{user.namespace}.")
        if resource_name not in declared and user.namespace not in changeset.unseen:
            changeset.propose(admin.SetUser(name, None))
