"""The SQL of the built-in schema registry.

- An id stands for one schema for ever, and is not issued again after that schema is erased. Only
  a mirror may then store its source's schema under it.
- Writers lock one row, so they run one at a time. Each passes the subject as it read it, and raises
  `Stale` if that has changed, so that slow checks run outside the transaction.
- A version that a schema refers to cannot be erased before that schema is.
- A process of format 1 would ignore a contract, and all of a config but its level, so the format
  rises before either is stored. Such a process stores no forms, and leaves those of what it erases.
"""

import hashlib
from collections.abc import Collection
from typing import Any
from uuid import UUID

import msgspec
import sqlalchemy as sa

from lakestream.metadata.cluster import formats
from lakestream.metadata.dialect import among, put_rows
from lakestream.metadata.schema import SCHEMA
from lakestream.registry import values
from lakestream.registry.config import BUILT_IN, UNSET, CompatibilityLevel, Config
from lakestream.registry.contracts import Contract
from lakestream.registry.values import Forms, SchemaSource, Stale, Subject, SubjectVersion, Version

_IDS_SKIPPED_BY_RECOVERY = 1_000_000

state = sa.Table(
    "registry_state",
    SCHEMA,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("last_schema_id", sa.Integer, nullable=False),
)
schemas = sa.Table(
    "registry_schemas",
    SCHEMA,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("fingerprint", sa.Text, nullable=False, unique=True),
    sa.Column("format", sa.Text, nullable=False),
    sa.Column("text", sa.Text, nullable=False),
    sa.Column("contract", sa.Text),
)
forms = sa.Table(
    "registry_forms",
    SCHEMA,
    sa.Column("schema_id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("normalized", sa.Boolean, primary_key=True),
    sa.Column("own", sa.Text, nullable=False),
    sa.Column("printed", sa.Text, nullable=False),
    sa.Index("registry_forms_own", "own"),
)
references = sa.Table(
    "registry_references",
    SCHEMA,
    sa.Column("schema_id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("subject", sa.Text, nullable=False),
    sa.Column("version", sa.Integer, nullable=False),
    sa.Index("registry_references_target", "subject", "version"),
)
subjects = sa.Table(
    "registry_subjects",
    SCHEMA,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("namespace", sa.Text),
    sa.Column("compatibility", sa.Text),
    sa.Column("config", sa.Text),  # All but the level.
)
versions = sa.Table(
    "registry_versions",
    SCHEMA,
    sa.Column("subject", sa.Text, primary_key=True),
    sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("schema_id", sa.Integer, nullable=False),
    sa.Column("deleted", sa.Boolean, nullable=False),
    sa.Index("registry_versions_schema", "schema_id"),
)
defaults = sa.Table(
    "registry_defaults",
    SCHEMA,
    sa.Column("namespace", sa.Text, primary_key=True),
    sa.Column("compatibility", sa.Text, nullable=False),
)
default_configs = sa.Table(
    "registry_default_configs",
    SCHEMA,
    sa.Column("namespace", sa.Text, primary_key=True),
    sa.Column("config", sa.Text, nullable=False),  # All but the level.
)


def subject(connection: sa.Connection, name: str) -> Subject | None:
    rows = connection.execute(
        sa.select(
            *subjects.c["namespace", "compatibility"],
            *versions.c["version", "schema_id", "deleted"],
            schemas.c.fingerprint,
        )
        .outerjoin_from(subjects, versions, versions.c.subject == subjects.c.name)
        .outerjoin(schemas, schemas.c.id == versions.c.schema_id)
        .where(subjects.c.name == name)
        .order_by(versions.c.version)
    ).all()
    if not rows:
        return None
    found = tuple(
        Version(r.version, r.schema_id, r.deleted, r.fingerprint) for r in rows if r.version
    )
    rest = connection.scalar(sa.select(subjects.c.config).where(subjects.c.name == name))
    return Subject(name, rows[0].namespace, _config(rows[0].compatibility, rest), found)


def subject_versions(
    connection: sa.Connection,
    ids: Collection[int] | None = None,
    referring_to: tuple[str, Collection[int]] | None = None,
    after: SubjectVersion | None = None,
    limit: int | None = None,
) -> list[SubjectVersion]:
    """Lists versions by subject and number.

    `ids` keeps those that hold these schemas. `referring_to` is a subject and some of its version
    numbers, and keeps those whose schemas refer to one of them.
    """
    key = versions.c["subject", "version"]
    columns = key.subject, subjects.c.namespace, *versions.c["version", "schema_id", "deleted"]
    query = sa.select(*columns).join_from(versions, subjects, key.subject == subjects.c.name)
    if ids is not None:
        query = query.where(among(connection, versions.c.schema_id, ids))
    if referring_to:
        name, numbers = referring_to
        named = references.c.subject == name, among(connection, references.c.version, numbers)
        referrers = sa.select(references.c.schema_id).where(*named)
        query = query.where(versions.c.schema_id.in_(referrers))
    if after:
        query = query.where(sa.tuple_(*key) > (after.subject, after.version))
    return [SubjectVersion(*row) for row in connection.execute(query.order_by(*key).limit(limit))]


def ids_of_guids(connection: sa.Connection, guids: Collection[UUID]) -> dict[UUID, int]:
    """A schema's guid is the first half of its fingerprint, so that one index finds both."""
    found = {}
    for guid in guids:
        begins = schemas.c.fingerprint.between(guid.hex + "0" * 32, guid.hex + "f" * 32)
        if schema_id := connection.scalar(sa.select(schemas.c.id).where(begins)):
            found[guid] = schema_id
    return found


def schema(connection: sa.Connection, schema_id: int) -> values.StoredSchema | None:
    referred = connection.execute(
        sa.select(*references.c["name", "subject", "version"])
        .where(references.c.schema_id == schema_id)
        .order_by(references.c.position)
    ).all()
    row = connection.execute(schemas.select().where(schemas.c.id == schema_id)).first()
    if row is None:
        return None
    source = SchemaSource(row.format, row.text, tuple(values.Reference(*r) for r in referred))
    return values.StoredSchema(source, _contract(row.contract), UUID(row.fingerprint[:32]))


def fingerprint_of(connection: sa.Connection, schema_id: int) -> str | None:
    found = connection.scalar(sa.select(schemas.c.fingerprint).where(schemas.c.id == schema_id))
    return None if found is None else str(found)


def contract(connection: sa.Connection, schema_id: int) -> Contract | None:
    row = connection.execute(sa.select(schemas.c.contract).where(schemas.c.id == schema_id)).first()
    return _contract(row.contract) if row else None


def source_at(connection: sa.Connection, name: str, number: int) -> SchemaSource | None:
    schema_id = _id_at(connection, name, number)
    stored = None if schema_id is None else schema(connection, schema_id)
    return stored.source if stored else None


def forms_of(connection: sa.Connection, ids: Collection[int], normalized: bool) -> dict[int, Forms]:
    chosen = among(connection, forms.c.schema_id, ids), forms.c.normalized == normalized
    rows = connection.execute(forms.select().where(*chosen))
    return {row.schema_id: Forms(row.own, row.printed) for row in rows}


def without_forms(
    connection: sa.Connection, format: str, namespace: str | None, limit: int
) -> list[int]:
    formed = sa.exists().where(forms.c.schema_id == schemas.c.id)
    chosen = schemas.c.format == format, ~formed, _in_namespace(namespace)
    return list(connection.scalars(sa.select(schemas.c.id).where(*chosen).limit(limit)))


def add_forms(connection: sa.Connection, schema_id: int, both: tuple[Forms, Forms]) -> None:
    rows = [(schema_id, normalized, *both[normalized]) for normalized in (False, True)]
    put_rows(connection, forms, tuple(forms.c.keys()), rows, replace=True)


def default_config(connection: sa.Connection, namespace: str) -> Config:
    """Returns the namespace's default, over the cluster's, over Confluent's."""
    wider = _own_default(connection, values.CLUSTER_WIDE).inheriting(BUILT_IN)
    return _own_default(connection, namespace).inheriting(wider) if namespace else wider


def change_default_config(
    connection: sa.Connection, namespace: str, changes: dict[str, Any] | None
) -> None:
    _lock(connection)
    stored = _to_store(connection, _own_default(connection, namespace).changed(changes))
    for table, value in zip((defaults, default_configs), stored, strict=True):
        connection.execute(table.delete().where(table.c.namespace == namespace))
        if value is not None:
            connection.execute(table.insert().values((namespace, value)))


def change_config(connection: sa.Connection, read: Subject, changes: dict[str, Any] | None) -> None:
    _lock_unchanged(connection, read)
    named = subjects.c.name == read.name
    level, rest = _to_store(connection, read.config.changed(changes))
    if level or rest or read.versions:
        connection.execute(subjects.update().where(named), {"compatibility": level, "config": rest})
    else:  # A subject with neither a config nor versions ceases to exist.
        connection.execute(subjects.delete().where(named))


def add_version(connection: sa.Connection, read: Subject, new: values.NewSchema) -> Version:
    """Adds a version. It takes the id of the same schema under another subject, if there is one."""
    _lock_unchanged(connection, read)
    source, contract = new.source, None if new.contract.is_empty() else new.contract.encode()
    if [_id_at(connection, r.subject, r.version) for r in source.references] != new.referred_ids:
        raise Stale
    if not new.contract.without_empty_parts().is_empty():
        formats.require(connection, 2)
    known = sa.select(schemas.c.id, schemas.c.fingerprint).order_by(schemas.c.id).limit(1)
    # Only within the namespace, because its clients will read the text that is stored.
    alike = known.join(forms, forms.c.schema_id == schemas.c.id).where(
        forms.c.own == new.forms[new.normalize].own,
        forms.c.normalized == new.normalize,
        schemas.c.contract == contract,
        _in_namespace(read.namespace),
    )
    fingerprint = _unshared_fingerprint(connection, read.namespace, new)
    same = known.where(schemas.c.fingerprint == fingerprint)
    if found := connection.execute(same).first() or connection.execute(alike).first():
        schema_id, fingerprint = found
    else:
        schema_id = skip_schema_ids(connection, 1)
        row = schema_id, fingerprint, source.format, source.text, contract
        connection.execute(schemas.insert().values(row))
        referred = enumerate(source.references)
        rows = [(schema_id, n, r.name, r.subject, r.version) for n, r in referred]
        put_rows(connection, references, tuple(references.c.keys()), rows)
        add_forms(connection, schema_id, new.forms)
    connection.execute(versions.insert().values((read.name, read.next_number, schema_id, False)))
    return Version(read.next_number, schema_id, False, fingerprint)


def _unshared_fingerprint(
    connection: sa.Connection, namespace: str | None, new: values.NewSchema
) -> str:
    """The schema's fingerprint, unless that would show the namespace another's Protobuf text.

    Comments are no part of a fingerprint. A schema that is set apart is found by its forms.
    """
    if new.source.format != "PROTOBUF":
        return new.fingerprint
    foreign = sa.select(schemas.c.id).where(
        schemas.c.fingerprint == new.fingerprint,
        schemas.c.text != new.source.text,
        ~_in_namespace(namespace),
    )
    if connection.scalar(foreign) is None:
        return new.fingerprint
    return hashlib.sha256((new.fingerprint + new.source.text).encode()).hexdigest()


def delete_versions(
    connection: sa.Connection, read: Subject, numbers: list[int], permanent: bool
) -> None:
    _lock_unchanged(connection, read)
    for found in subject_versions(connection, referring_to=(read.name, numbers)):
        goes_too = found.subject == read.name and found.version in numbers
        if not goes_too and (permanent or not found.deleted):
            raise values.StillReferenced
    chosen = (versions.c.subject == read.name) & among(connection, versions.c.version, numbers)
    if not permanent:
        connection.execute(versions.update().where(chosen), {"deleted": True})
        return
    ids = set(connection.scalars(versions.delete().where(chosen).returning(versions.c.schema_id)))
    ids -= {found.schema_id for found in subject_versions(connection, ids)}
    connection.execute(references.delete().where(among(connection, references.c.schema_id, ids)))
    connection.execute(forms.delete().where(among(connection, forms.c.schema_id, ids)))
    connection.execute(schemas.delete().where(among(connection, schemas.c.id, ids)))
    if len(numbers) == len(read.versions):
        connection.execute(subjects.delete().where(subjects.c.name == read.name))


def skip_schema_ids(connection: sa.Connection, count: int = _IDS_SKIPPED_BY_RECOVERY) -> int:
    """Takes `count` ids and returns the last. Recovery skips ids that a restore has forgotten."""
    step = state.update().values(last_schema_id=state.c.last_schema_id + count)
    return int(connection.execute(step.returning(state.c.last_schema_id)).scalar_one())


def _lock_unchanged(connection: sa.Connection, read: Subject) -> None:
    """Takes the writers' lock, checks that the subject is still as read, and creates it if new."""
    _lock(connection)
    stored = subject(connection, read.name)
    if (stored or Subject(read.name, read.namespace)) != read:
        raise Stale
    if stored is None:
        connection.execute(subjects.insert().values(name=read.name, namespace=read.namespace))


def _lock(connection: sa.Connection) -> None:
    connection.execute(sa.select(state.c.id).with_for_update())


def _in_namespace(namespace: str | None) -> sa.ColumnElement[bool]:
    """Whether a schema is under a subject that the namespace has, or that has no namespace."""
    held = sa.exists().where(versions.c.schema_id == schemas.c.id)
    if namespace is None:
        return held
    own = subjects.c.namespace.is_(None) | (subjects.c.namespace == namespace)
    return held.where(subjects.c.name == versions.c.subject, own)


def _contract(stored: str | None) -> Contract:
    return msgspec.json.decode(stored or "{}", type=Contract)


def _config(level: str | None, rest: str | None) -> Config:
    config = msgspec.json.decode(rest or "{}", type=Config)
    known = CompatibilityLevel(level) if level else None
    return msgspec.structs.replace(config, compatibility_level=known)


def _own_default(connection: sa.Connection, namespace: str) -> Config:
    level, rest = (
        connection.scalar(sa.select(column).where(column.table.c.namespace == namespace))
        for column in (defaults.c.compatibility, default_configs.c.config)
    )
    return _config(level, rest)


def _to_store(connection: sa.Connection, config: Config) -> tuple[str | None, str | None]:
    """Returns the level and the rest, having raised the cluster's format if the rest needs that."""
    if config.normalize or config.compatibility_group or config.shapes_contracts():
        formats.require(connection, 2)
    level = config.compatibility_level
    rest = msgspec.structs.replace(config, compatibility_level=None)
    return level and level.value, None if rest == UNSET else msgspec.json.encode(rest).decode()


def _id_at(connection: sa.Connection, name: str, number: int) -> int | None:
    chosen = (versions.c.subject == name) & (versions.c.version == number)
    found: int | None = connection.scalar(sa.select(versions.c.schema_id).where(chosen))
    return found
