"""The SQL of the built-in schema registry.

- An id stands for one schema for ever, and is not issued again after that schema is erased.
- Writers lock one row, so they run one at a time. Each passes the subject as it read it, and raises
  `Stale` if that has changed, so that slow checks run outside the transaction.
- A version that a schema refers to cannot be erased before that schema is.
"""

from collections.abc import Collection
from uuid import UUID

import sqlalchemy as sa

from lakestream.metadata.dialect import among, put_rows
from lakestream.metadata.schema import SCHEMA
from lakestream.registry import values
from lakestream.registry.values import SchemaSource, Stale, Subject, SubjectVersion, Version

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
    return Subject(name, rows[0].namespace, rows[0].compatibility, found)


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


def source(connection: sa.Connection, schema_id: int) -> SchemaSource | None:
    referred = connection.execute(
        sa.select(*references.c["name", "subject", "version"])
        .where(references.c.schema_id == schema_id)
        .order_by(references.c.position)
    ).all()
    query = sa.select(schemas.c.format, schemas.c.text).where(schemas.c.id == schema_id)
    row = connection.execute(query).first()
    imports = tuple(values.Reference(*each) for each in referred)
    return SchemaSource(row.format, row.text, imports) if row else None


def source_at(connection: sa.Connection, name: str, number: int) -> SchemaSource | None:
    schema_id = _id_at(connection, name, number)
    return None if schema_id is None else source(connection, schema_id)


def default_level(connection: sa.Connection, namespace: str) -> str:
    """Returns the namespace's default level, or else the cluster's, or else Confluent's."""
    query = defaults.select().where(defaults.c.namespace.in_([namespace, values.CLUSTER_WIDE]))
    levels: dict[str, str] = dict(connection.execute(query).all())
    return levels.get(namespace) or levels.get(values.CLUSTER_WIDE, "BACKWARD")


def set_default_level(connection: sa.Connection, namespace: str, level: str | None) -> None:
    if level is None:
        connection.execute(defaults.delete().where(defaults.c.namespace == namespace))
    else:
        put_rows(connection, defaults, tuple(defaults.c.keys()), [(namespace, level)], replace=True)


def set_level(connection: sa.Connection, read: Subject, level: str | None) -> None:
    _lock_unchanged(connection, read)
    named = subjects.c.name == read.name
    connection.execute(subjects.update().where(named), {"compatibility": level})
    # A subject with neither a level nor versions ceases to exist.
    used = sa.exists().where(versions.c.subject == read.name)
    connection.execute(subjects.delete().where(named, subjects.c.compatibility.is_(None), ~used))


def add_version(
    connection: sa.Connection,
    read: Subject,
    new: SchemaSource,
    fingerprint: str,
    referred_ids: list[int],
) -> Version:
    """Adds a version. `referred_ids` are what `new.references` stood for when it was checked."""
    _lock_unchanged(connection, read)
    if [_id_at(connection, r.subject, r.version) for r in new.references] != referred_ids:
        raise Stale
    known = sa.select(schemas.c.id).where(schemas.c.fingerprint == fingerprint)
    if (schema_id := connection.scalar(known)) is None:
        schema_id = skip_schema_ids(connection, 1)
        connection.execute(schemas.insert().values((schema_id, fingerprint, new.format, new.text)))
        rows = [(schema_id, n, r.name, r.subject, r.version) for n, r in enumerate(new.references)]
        put_rows(connection, references, tuple(references.c.keys()), rows)
    number = read.versions[-1].number + 1 if read.versions else 1
    connection.execute(versions.insert().values((read.name, number, schema_id, False)))
    return Version(number, schema_id, False, fingerprint)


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
    connection.execute(schemas.delete().where(among(connection, schemas.c.id, ids)))
    if len(numbers) == len(read.versions):
        connection.execute(subjects.delete().where(subjects.c.name == read.name))


def skip_schema_ids(connection: sa.Connection, count: int = _IDS_SKIPPED_BY_RECOVERY) -> int:
    """Takes `count` ids and returns the last. Recovery skips ids that a restore has forgotten."""
    step = state.update().values(last_schema_id=state.c.last_schema_id + count)
    return int(connection.execute(step.returning(state.c.last_schema_id)).scalar_one())


def _lock_unchanged(connection: sa.Connection, read: Subject) -> None:
    """Takes the writers' lock, checks that the subject is still as read, and creates it if new."""
    connection.execute(sa.select(state.c.id).with_for_update())
    stored = subject(connection, read.name)
    if (stored or Subject(read.name, read.namespace)) != read:
        raise Stale
    if stored is None:
        connection.execute(subjects.insert().values(name=read.name, namespace=read.namespace))


def _id_at(connection: sa.Connection, name: str, number: int) -> int | None:
    chosen = (versions.c.subject == name) & (versions.c.version == number)
    found: int | None = connection.scalar(sa.select(versions.c.schema_id).where(chosen))
    return found
