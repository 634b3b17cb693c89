"""Converts one resource into the engine's values, or raises `SpecRejected`."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from lakestream.api import capabilities, policy, streams, topics, units, users
from lakestream.api.errors import InvalidArgument
from lakestream_operator import resources
from lakestream_operator.plan.conditions import Condition, Reason, SpecRejected, refused
from lakestream_operator.resources.base import KeyRef
from lakestream_operator.resources.parsing import FieldPath, suggestion
from lakestream_operator.resources.policy import Baseline

# Secrets' values, by namespace and name. With None, every Secret is taken to exist.
Secrets = Mapping[tuple[str, str], Mapping[str, bytes]] | None

_NO_OWNER = streams.Owner("")
# The same seed gives the same salt, so an unchanged password is no change to the engine.
_verifier = functools.lru_cache(maxsize=50_000)(users.Verifier.of)


@dataclass(frozen=True, slots=True)
class DeclaredStream:
    """The settings that a Stream manages. It leaves alone what is None or absent here."""

    owner: streams.Owner
    partitions: int | None
    config: dict[str, str]
    properties: dict[str, str]
    schema: streams.StreamSchema | None
    grants: dict[str, tuple[users.Operation, ...]] | None

    def onto(self, stream: streams.Stream) -> streams.Stream:
        """Sets what is declared on `stream`, and resets what this resource no longer declares."""
        before = owner_of(stream)
        owner = replace(self.owner, policy=before.policy)
        if (before.name, before.uid) != (owner.name, owner.uid):
            stream, before = released(stream), _NO_OWNER
        schema = streams.StreamSchema() if "schema" in before.fields else stream.schema
        grants = {} if "grants" in before.fields else stream.grants
        return replace(
            stream,
            owner=owner,
            config=_without(stream.config, before.config_keys) | self.config,
            properties=_without(stream.properties, before.property_keys) | self.properties,
            schema=self.schema or schema,
            grants=grants if self.grants is None else self.grants,
        )


def owner_of(stream: streams.Stream) -> streams.Owner:
    """The resources that declare the stream and its policy. A name is empty where none does."""
    return stream.owner or _NO_OWNER


def released(stream: streams.Stream) -> streams.Stream:
    """The stream once its resource is gone. Its settings stay, as a default could delete data."""
    if stream.owner is None:
        return stream
    return replace(
        stream,
        owner=streams.Owner("", policy=stream.owner.policy) if stream.owner.policy else None,
        grants={} if "grants" in stream.owner.fields else stream.grants,
    )


def declared_stream(resource: resources.Stream) -> DeclaredStream:
    spec = resource.spec
    with _at("spec", "topicName"):
        topics.check_topic_name(resource.topic)
    if streams.LOGICAL_NAME in spec.properties:
        path = ("spec", "properties", streams.LOGICAL_NAME)
        raise refused(Reason.INVALID_SPEC, path, "is always the topic's name; use topicName")
    config, schema, grants = _config(resource), None, None
    if spec.value_schema:
        given = spec.value_schema.model_dump(exclude_none=True)
        schema = msgspec.convert(given, streams.StreamSchema)
    if spec.grants is not None:
        allowed = {(grant.namespace, name) for grant in spec.grants for name in grant.operations}
        grants = {
            grant.namespace: tuple(o for o in users.Operation if (grant.namespace, o) in allowed)
            for grant in spec.grants
        }
    owner = streams.Owner(
        resource.metadata.name,
        resource.metadata.uid,
        config_keys=tuple(sorted(config)),
        property_keys=tuple(sorted(spec.properties)),
        fields=tuple(n for n, v in (("schema", schema), ("grants", grants)) if v is not None),
    )
    return DeclaredStream(owner, spec.partitions, config, spec.properties, schema, grants)


def declared_policy(spec: Baseline) -> policy.MaterializationPolicy:
    given = spec.model_dump(by_alias=True, exclude_none=True)
    return msgspec.convert(given, policy.MaterializationPolicy)


def declared_catalog(
    resource: resources.TableCatalog, secrets: Secrets
) -> tuple[policy.TableCatalog, dict[str, str]]:
    """The catalog, and the connection values that must stay out of the metadata store."""
    spec, namespace = resource.spec, resource.metadata.namespace
    if resource.cluster_key.namespace != namespace:
        message = "a TableCatalog must be in its cluster's namespace"
        raise refused(Reason.INVALID_SPEC, ("metadata", "namespace"), message)
    # Any other name is a third party's sink, unless it looks like a typo.
    if spec.type not in capabilities.BUILT_IN and (
        hint := suggestion(spec.type, capabilities.BUILT_IN, cutoff=0.8)
    ):
        raise refused(Reason.INVALID_SPEC, ("spec", "type"), f"unknown type{hint}")
    for key in spec.connection.keys() & spec.connection_from.keys():
        raise refused(Reason.INVALID_SPEC, ("spec", "connection", key), "is also in connectionFrom")
    hidden = {k: v for k, v in spec.connection.items() if capabilities.secrets_in(k, v)}
    access: dict[str, tuple[str, ...]] = {}
    for entry in spec.access:
        access[entry.namespace] = (*access.get(entry.namespace, ()), *entry.table_namespaces)
    catalog = policy.TableCatalog(
        resource.metadata.name,
        spec.type,
        connection=_without(spec.connection, hidden),
        properties=spec.properties,
        secret_keys=tuple(sorted({*hidden, *spec.connection_from})),
        access={namespace: ("*",)} | access,
    )
    refuse_fields(("spec",), capabilities.refused_in_catalog(catalog))
    for key, source in spec.connection_from.items():
        path = ("spec", "connectionFrom", key)
        hidden[key] = secret_value(secrets, namespace, source.secret_key_ref, path)
    return catalog, hidden


def declared_rules(resource: resources.StreamUser) -> tuple[users.Rule, ...]:
    return tuple(
        msgspec.convert(rule.model_dump(by_alias=True), users.Rule) for rule in resource.spec.access
    )


def declared_verifier(
    resource: resources.StreamUser, username: str, secrets: Secrets, cluster_id: str
) -> users.Verifier:
    path = ("spec", "passwordSecretRef")
    password = secret_value(secrets, resource.metadata.namespace, resource.password_ref, path)
    if not password:
        raise refused(Reason.INVALID_SECRET, path, "the password is empty")
    return _verifier(password, f"{cluster_id}/{resource.metadata.uid}/{username}")


def refuse_fields(prefix: FieldPath, refusals: Iterable[capabilities.Refusal]) -> None:
    """Raises `SpecRejected` if a sink refuses any field. `prefix` is the fields' parent."""
    if found := list(refusals):
        raise fields_refused(prefix, found)


def fields_refused(prefix: FieldPath, refusals: Iterable[capabilities.Refusal]) -> SpecRejected:
    problems = [resources.Problem((*prefix, *_steps(r.field)), r.reason) for r in refusals]
    return SpecRejected(Condition.about(Reason.FIELD_REFUSED, *problems))


def _config(resource: resources.Stream) -> dict[str, str]:
    spec = resource.spec
    config: dict[str, str] = {}
    if spec.profile:
        config[topics.PROFILE] = spec.profile
    if spec.retention and (time := spec.retention.time):
        with _at("spec", "retention", "time"):
            config["retention.ms"] = str(-1 if time == "unlimited" else units.milliseconds(time))
    if spec.retention and (size := spec.retention.size):
        with _at("spec", "retention", "size"):
            config["retention.bytes"] = str(-1 if size == "unlimited" else units.byte_count(size))
    problems = []
    for key, value in spec.config.items():
        try:
            if key in config:
                raise InvalidArgument("is also set by spec.retention or spec.profile; keep one")
            config |= topics.checked_config({key: value})
        except InvalidArgument as error:
            problems.append(resources.Problem(("spec", "config", key), str(error)))
    if problems:
        raise SpecRejected(Condition.about(Reason.INVALID_SPEC, *problems))
    return config


def secret_value(secrets: Secrets, namespace: str, ref: KeyRef, path: FieldPath) -> str:
    if secrets is None:
        return "unknown"
    secret = secrets.get((namespace, ref.name))
    if secret is None or ref.key not in secret:
        lack = "does not exist" if secret is None else f"has no key {ref.key}"
        message = f"Secret {namespace}/{ref.name} {lack}"
        raise refused(Reason.SECRET_NOT_FOUND, path, message)
    try:
        # A Secret made from a file ends in a line break that is no part of the value.
        return secret[ref.key].decode().rstrip("\r\n")
    except UnicodeDecodeError:
        message = f"key {ref.key} of Secret {namespace}/{ref.name} is not UTF-8 text"
        raise refused(Reason.INVALID_SECRET, path, message) from None


def _steps(field: str) -> FieldPath:
    """A dotted field name as a path. The keys of these maps may hold dots themselves."""
    first, _, rest = field.partition(".")
    if first in ("connection", "connectionFrom", "connectionOverrides", "properties"):
        return first, rest
    steps = field.replace("[", ".").replace("]", "").split(".")
    return tuple(int(step) if step.isdigit() else step for step in steps)


def _without(values: Mapping[str, str], keys: Iterable[str]) -> dict[str, str]:
    return {key: value for key, value in values.items() if key not in keys}


@contextmanager
def _at(*path: str) -> Iterator[None]:
    try:
        yield
    except InvalidArgument as error:
        raise refused(Reason.INVALID_SPEC, path, str(error)) from None
