"""Stores a source's schemas in the built-in registry, under their own ids and version numbers."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import sqlalchemy as sa

from lakestream.api.errors import LakestreamError
from lakestream.metadata.dialect import among, put_rows
from lakestream.registry import sql as registry
from lakestream.registry.contracts import Contract
from lakestream.registry.sql import references, schemas, state, subjects, versions
from lakestream.registry.values import SchemaSource

# The ids that this cluster issues stay about so far above the source's, which go on growing.
SCHEMA_ID_LEAP = 1_000_000
_LAST_ID = 2**31 - 1 - SCHEMA_ID_LEAP


class SchemaConflict(LakestreamError):
    """A version of the source cannot be stored as it is."""


class Imported(NamedTuple):
    """One version of the source, with all that its id stands for."""

    subject: str
    number: int
    deleted: bool
    schema_id: int
    source: SchemaSource
    contract: Contract
    fingerprint: str


def keep_above(connection: sa.Connection, schema_id: int) -> None:
    """Moves the ids that this cluster issues far above one that the source has issued."""
    leap = min(schema_id + SCHEMA_ID_LEAP, _LAST_ID)
    near = state.c.last_schema_id < leap - SCHEMA_ID_LEAP // 2
    connection.execute(state.update().where(near).values(last_schema_id=leap))


def store(connection: sa.Connection, namespace: str, new: Imported) -> None:
    """Adds the version unless it is there. Raises `SchemaConflict`, and never replaces anything."""
    connection.execute(sa.select(state.c.id).with_for_update())
    subject = registry.subject(connection, new.subject)
    if subject and subject.namespace not in (None, namespace):
        raise SchemaConflict(f"subject {new.subject} belongs to another namespace here")
    known = [v for v in subject.versions if v.number == new.number] if subject else []
    if known and known[0].schema_id != new.schema_id:
        raise SchemaConflict(
            f"version {new.number} of subject {new.subject} has id {new.schema_id} at the source "
            f"and id {known[0].schema_id} here; delete it here permanently"
        )
    _store_schema(connection, new)
    if subject is None:
        connection.execute(subjects.insert().values(name=new.subject, namespace=namespace))
    if not known:
        row = new.subject, new.number, new.schema_id, new.deleted
        connection.execute(versions.insert().values(row))


def _store_schema(connection: sa.Connection, new: Imported) -> None:
    source, schema_id = new.source, new.schema_id
    if stored := connection.execute(schemas.select().where(schemas.c.id == schema_id)).first():
        known = registry.schema(connection, schema_id)
        # The first half may be the guid that another registry gave it.
        if stored.fingerprint[32:] == new.fingerprint[32:] or (known and known.source == source):
            return
        raise SchemaConflict(
            f"id {schema_id}, of subject {new.subject}, stands for another schema here; delete "
            "that one permanently, or keep the source's registry as the cluster's"
        )
    fingerprint = new.fingerprint
    if connection.scalar(sa.select(schemas.c.id).where(schemas.c.fingerprint == fingerprint)):
        # An alias: one schema under a second id. Lookups find it by its forms.
        fingerprint = hashlib.sha256(f"{fingerprint} {schema_id}".encode()).hexdigest()
    contract = None if new.contract.is_empty() else new.contract.encode()
    row = schema_id, fingerprint, source.format, source.text, contract
    connection.execute(schemas.insert().values(row))
    rows = [(schema_id, n, r.name, r.subject, r.version) for n, r in enumerate(source.references)]
    put_rows(connection, references, tuple(references.c.keys()), rows)


def mark_deleted(connection: sa.Connection, subject: str, deleted: Mapping[int, bool]) -> None:
    """Soft-deletes or restores versions, by their numbers."""
    connection.execute(sa.select(state.c.id).with_for_update())
    for value in (True, False):
        numbers = [number for number, wanted in deleted.items() if wanted == value]
        chosen = versions.c.subject == subject, among(connection, versions.c.version, numbers)
        connection.execute(versions.update().where(*chosen), {"deleted": value})


def has_default_config(connection: sa.Connection, namespace: str) -> bool:
    tables = registry.defaults, registry.default_configs
    return any(
        connection.scalar(sa.select(table.c.namespace).where(table.c.namespace == namespace))
        for table in tables
    )
