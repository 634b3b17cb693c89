"""Turns a KafkaUser into the spec of a StreamUser with the same name and password."""

from collections.abc import Collection
from typing import Any

from lakestream_operator.manifests.strimzi.acls import access_rules
from lakestream_operator.manifests.strimzi.models import Kafka, KafkaUser, Note


def user_spec(
    user: KafkaUser, kafka: Kafka | None, topics: Collection[str], note: Note
) -> dict[str, Any]:
    acls = user.spec.authorization.acls
    if not acls:
        note(("spec", "authorization"), "it has no ACLs, so the StreamUser may do nothing")
    return {
        "username": user.metadata.name,
        "passwordSecretRef": _password(user, kafka, note),
        "access": access_rules(acls, topics, note),
    }


def _password(user: KafkaUser, kafka: Kafka | None, note: Note) -> dict[str, str] | None:
    login, name = user.spec.authentication, user.metadata.name
    if login is None or login.type != "scram-sha-512":
        message = (
            "only scram-sha-512 is carried over; the user gets a new password, in Secret "
            f"{name}-lakestream"
        )
        note(("spec", "authentication", "type"), message)
        return None
    if login.password:
        return login.password.value_from.secret_key_ref.model_dump()
    prefix = kafka.spec.entity_operator.user_operator.secret_prefix if kafka else ""
    return {"name": user.status.secret or prefix + name, "key": "password"}
