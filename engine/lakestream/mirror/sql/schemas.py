"""Stores a source's schemas in the built-in registry, under their own ids and version numbers."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import sqlalchemy as sa

from lakestream.api.errors import LakestreamError
from lakestream.metadata.dialect import among, put_rows
from lakestream.mirror.sql import declared
from lakestream.mirror.sql.declared import Declarations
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


def store(
    connection: sa.Connection, namespace: str, new: Imported, declarations: Declarations
) -> None:
    """Adds the version unless it is there. Raises `SchemaConflict` if another has its place."""
    connection.execute(sa.select(state.c.id).with_for_update())
    subject = registry.subject(connection, new.subject)
    if subject and subject.namespace not in (None, namespace):
        raise SchemaConflict(f"subject {new.subject} belongs to another namespace here")
    has_version = _has_version(connection, new, declarations)
    if not _has_schema(connection, new, declarations):
        # The version that had this id has followed its schema to another.
        has_version = has_version and _has_version(connection, new, declarations)
        _add_schema(connection, new)
    if subject is None:
        connection.execute(subjects.insert().values(name=new.subject, namespace=namespace))
    if not has_version:
        row = new.subject, new.number, new.schema_id, new.deleted
        connection.execute(versions.insert().values(row))


def _has_version(connection: sa.Connection, new: Imported, declarations: Declarations) -> bool:
    """Says whether the version is there. If not, its number is free afterwards."""
    subject = registry.subject(connection, new.subject)
    old = next((v for v in subject.versions if v.number == new.number), None) if subject else None
    if old is None or old.schema_id == new.schema_id:
        return old is not None
    is_local = old.schema_id > new.schema_id + SCHEMA_ID_LEAP // 2
    if not declared.free_version(connection, declarations, new.subject, old, is_local):
        raise SchemaConflict(
            f"version {new.number} of subject {new.subject} has id {new.schema_id} at the source "
            f"and id {old.schema_id} here; delete it here permanently"
        )
    return False


def _has_schema(connection: sa.Connection, new: Imported, declarations: Declarations) -> bool:
    """Says whether the schema is there. If not, its id is free afterwards."""
    if (fingerprint := registry.fingerprint_of(connection, new.schema_id)) is None:
        return False
    known = registry.schema(connection, new.schema_id)
    # The first half may be the guid that another registry gave it.
    if fingerprint[32:] == new.fingerprint[32:] or (known and known.source == new.source):
        return True
    if not declared.free_id(connection, declarations, new.schema_id):
        raise SchemaConflict(
            f"id {new.schema_id}, of subject {new.subject}, stands for another schema here; delete "
            "that one permanently, or keep the source's registry as the cluster's"
        )
    return False


def _add_schema(connection: sa.Connection, new: Imported) -> None:
    source, schema_id = new.source, new.schema_id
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
