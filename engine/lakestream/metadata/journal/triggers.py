"""Has the database note, in each transaction, the keys of the journalled rows that it changes.

Triggers do it, so no statement can forget to. The outbox holds keys alone: a cut reads the rows as
its snapshot has them, so the order of the changes does not matter.
"""

from functools import partial

import sqlalchemy as sa

from lakestream.metadata import dialect, migrations, table_locks
from lakestream.metadata.journal.tables import JOURNALLED, Journalled
from lakestream.metadata.schema import journal_position

FORMAT = 2  # An older process would neither ship the outbox, nor wait for a cut before it deletes.

_WAIT_SECONDS = 0.5
# For one table. After a second, PostgreSQL reorders waits for locks that have formed a circle.
_LOCK_SECONDS = 2
# The comment on a table's function is the revision of the schema that its triggers were made for.
_REVISION = "SELECT obj_description(to_regproc(%s), 'pg_proc')"


def install(connection: sa.Connection) -> None:
    """Puts the triggers on every table at once, which only a quiet database allows."""
    if _are_installed(connection):
        return
    if dialect.is_postgresql(connection):
        table_locks.alter(connection, JOURNALLED, partial(create, connection), _WAIT_SECONDS)
    else:
        create(connection)


def install_next(connection: sa.Connection) -> bool:
    """Takes one step toward `install`, beside running brokers. False if it could take none.

    Writers lock tables in their own orders, so under load no transaction ever gets all of them.
    """
    if _are_installed(connection):
        return False
    if not dialect.is_postgresql(connection):
        create(connection)
        return True
    for name in JOURNALLED:
        revision = connection.exec_driver_sql(_REVISION, (_function_of(name),)).scalar()
        if (revision or "") < migrations.NEWEST:
            change = partial(_create_on, connection, name)
            return table_locks.alter_beside_readers(connection, name, change, _LOCK_SECONDS)
    _note_installed(connection)
    return True


def create(connection: sa.Connection) -> None:
    """`install`, where no commit can queue behind its locks. It waits for writers alone."""
    for name in JOURNALLED:
        _create_on(connection, name)
    _note_installed(connection)


def _are_installed(connection: sa.Connection) -> bool:
    """Its lock keeps other installers out."""
    installed = sa.select(journal_position.c.triggers).with_for_update()
    return bool(connection.execute(installed).scalar_one() >= migrations.NEWEST)


def _note_installed(connection: sa.Connection) -> None:
    # What was written without them is in no segment, so it takes a checkpoint.
    noted = journal_position.update().values(triggers=migrations.NEWEST, checkpoint_time=0)
    connection.execute(noted)


def _create_on(connection: sa.Connection, name: str) -> None:
    on = _on_postgresql if dialect.is_postgresql(connection) else _on_sqlite
    table = JOURNALLED[name]
    for statement in on(name, table, _compared(connection, name, table)):
        connection.exec_driver_sql(statement)


def _function_of(table: str) -> str:
    return f"lakestream_journal_{table}"


def _compared(connection: sa.Connection, name: str, table: Journalled) -> list[str]:
    """The columns of which an update must change one to count. None: every update counts."""
    if not table.ignored:
        return []
    columns = connection.exec_driver_sql(f"SELECT * FROM {name} LIMIT 0").keys()
    return [f'"{column}"' for column in columns if column not in table.ignored]


def _on_postgresql(name: str, table: Journalled, compared: list[str]) -> list[str]:
    """One row of the outbox for each statement, however many rows that changes."""
    key, now = ", ".join(f'"{column}"' for column in table.key), dialect.NOW_MS["postgresql"]

    def function(called: str, rows: str) -> str:
        return f"""
            CREATE OR REPLACE FUNCTION {called}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                INSERT INTO journal_outbox
                SELECT pg_current_xact_id()::text::bigint, {now}, '{name}',
                    json_agg(json_build_array({key}))::text
                FROM {rows} HAVING count(*) > 0;
                RETURN NULL;
            END $$"""

    def trigger(event: str, tables: str, called: str) -> str:
        return (
            f"CREATE OR REPLACE TRIGGER journal_{event} AFTER {event} ON {name} "
            f"REFERENCING {tables} FOR EACH STATEMENT EXECUTE FUNCTION {called}()"
        )

    note, new = _function_of(name), "NEW TABLE AS changed"
    statements = [
        function(note, "changed"),
        f"COMMENT ON FUNCTION {note} IS '{migrations.NEWEST}'",
        trigger("insert", new, note),
        trigger("delete", "OLD TABLE AS changed", note),
    ]
    if compared:
        note, select = f"{note}_updated", f"SELECT {', '.join(compared)} FROM"
        statements.append(function(note, f"({select} changed EXCEPT {select} former) AS rest"))
        new += " OLD TABLE AS former"
    return [";".join([*statements, trigger("update", new, note)])]


def _on_sqlite(name: str, table: Journalled, compared: list[str]) -> list[str]:
    differs = " OR ".join(f"NEW.{column} IS NOT OLD.{column}" for column in compared)
    statements = []
    for event, row in (("insert", "NEW"), ("update", "NEW"), ("delete", "OLD")):
        key = ", ".join(f'{row}."{column}"' for column in table.key)
        when = f"WHEN {differs}" if differs and event == "update" else ""
        statements += [
            f"DROP TRIGGER IF EXISTS journal_{name}_{event}",
            f"""CREATE TRIGGER journal_{name}_{event} AFTER {event} ON {name} {when} BEGIN
                INSERT INTO journal_outbox (time, name, keys)
                VALUES ({dialect.NOW_MS["sqlite"]}, '{name}', json_array(json_array({key})));
            END""",
        ]
    return statements
