"""Moves a schema that a Stream has declared out of the way of a source's ids and version numbers.

A Stream registers its definition when it is applied, which is often before its mirror runs. It
gives way only where no record can have named it. The admin API's audit registers an erased one
again.
"""

from collections.abc import Callable
from typing import NamedTuple

import sqlalchemy as sa

from lakestream.metadata.log import rows as logs
from lakestream.registry import sql as registry
from lakestream.registry.sql import forms, references, schemas, versions
from lakestream.registry.values import Version


class Declaration(NamedTuple):
    """A Stream's definition, and its topic."""

    text: str
    log_ids: tuple[int, ...]
    has_sources_ids: bool  # A mirror fills it, so its records name that source's schemas.


Declarations = Callable[[str], Declaration | None]  # By subject.


def free_id(connection: sa.Connection, declarations: Declarations, schema_id: int) -> bool:
    """Gives the schema a new id, if only Streams hold it. Says whether it did."""
    stored = connection.execute(schemas.select().where(schemas.c.id == schema_id)).one()
    for holder in registry.subject_versions(connection, [schema_id]):
        declared = declarations(holder.subject)
        if not declared or declared.text != stored.text:
            return False
        if not (declared.has_sources_ids or _is_unwritten(connection, declared)):
            return False
    if connection.scalar(sa.select(sa.exists().where(references.c.schema_id == schema_id))):
        return False
    new_id = registry.skip_schema_ids(connection, 1)
    connection.execute(
        versions.update().where(versions.c.schema_id == schema_id).values(schema_id=new_id)
    )
    _erase(connection, schema_id)
    connection.execute(schemas.insert().values({**stored._asdict(), "id": new_id}))
    return True


def free_version(
    connection: sa.Connection,
    declarations: Declarations,
    subject: str,
    old: Version,
    is_local: bool,
) -> bool:
    """Erases the version, if it is a mirrored Stream's. `is_local`: its id was issued here."""
    declared, stored = declarations(subject), registry.schema(connection, old.schema_id)
    if not (
        declared and declared.has_sources_ids and stored and stored.source.text == declared.text
    ):
        return False
    is_shared = len(registry.subject_versions(connection, [old.schema_id], limit=2)) > 1
    if not (is_local or is_shared or _is_unwritten(connection, declared)):
        return False  # It may have been copied, and records may name it.
    if registry.subject_versions(connection, referring_to=(subject, [old.number]), limit=1):
        return False
    chosen = versions.c.subject == subject, versions.c.version == old.number
    connection.execute(versions.delete().where(*chosen))
    if not is_shared:
        _erase(connection, old.schema_id)
    return True


def _is_unwritten(connection: sa.Connection, declared: Declaration) -> bool:
    return not any(row.appended_bytes for row in logs.load(connection, declared.log_ids).values())


def _erase(connection: sa.Connection, schema_id: int) -> None:
    for column in (references.c.schema_id, forms.c.schema_id, schemas.c.id):
        connection.execute(column.table.delete().where(column == schema_id))
