"""The migrations make the tables that the code defines, however many processes run them."""

import contextlib
import importlib
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
import sqlalchemy as sa
from alembic import command, config
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import lakestream
from lakestream.api.errors import StoreUnavailable
from lakestream.metadata import migrations
from lakestream.metadata.migrations import VERSION_TABLE
from lakestream.metadata.schema import SCHEMA
from lakestream.metadata.store import MetadataStore


async def test_the_migrations_make_the_tables_that_the_code_expects(engine):

    package = Path(lakestream.__file__).parent
    for file in package.rglob("*.py"):
        if "sa.Table(" in file.read_text():
            importlib.import_module(
                ".".join(file.relative_to(package.parent).with_suffix("").parts)
            )

    def differences(connection: sa.Connection):
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        return compare_metadata(context, SCHEMA)

    assert await engine.metadata.read(differences) == []


def test_two_processes_migrate_at_once(postgres_url):
    script = (
        "import asyncio, sys; import alembic.command\n"
        "from lakestream.metadata import store; from lakestream.metadata.cluster import identity\n"
        "database = store.MetadataStore(sys.argv[1]); print(flush=True); input()\n"
        "row = asyncio.run(database.write(identity.initialise, sys.argv[2], watermark=False))\n"
        "print(row.identity.cluster_id)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    both = [
        subprocess.Popen([sys.executable, "-c", script, postgres_url, n], **pipes) for n in "ab"
    ]
    for process in both:
        process.stdout.readline()
    for process in both:
        print(file=process.stdin, flush=True)
    assert {process.communicate()[0] for process in both} in ({"a\n"}, {"b\n"})


@pytest.fixture
async def released_schema(postgres_url):
    """A store whose tables are those of the first release."""

    def migrate(connection):
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(Path(migrations.__file__).parent))
        command.upgrade(settings, "0005")

    async with contextlib.aclosing(MetadataStore(postgres_url)) as store:
        await store.write(migrate, watermark=False)
        yield store


async def test_a_migration_makes_nobody_wait_while_a_backup_runs(released_schema, monkeypatch):
    store, sent = released_schema, []
    monkeypatch.setattr(migrations, "_WAIT_SECONDS", 0.1)

    def migrate(connection):
        sa.event.listen(connection, "before_cursor_execute", lambda *call: sent.append(call[2]))
        migrations.migrate(connection)

    tables = await store.read(lambda connection: sa.inspect(connection).get_table_names())
    with psycopg.connect(store.url) as backup:
        backup.execute(f"LOCK TABLE {', '.join(tables)} IN ACCESS SHARE MODE")
        with pytest.raises(StoreUnavailable, match="pg_dump"):
            await store.write(migrate, watermark=False)
    assert {statement.split()[0] for statement in sent} == {"SELECT"}

    await store.write(migrate, watermark=False)
    assert await store.read(migrations.revision) == migrations.NEWEST
    altered = {statement.split()[2] for statement in sent if statement.startswith("ALTER TABLE")}
    assert altered == set(migrations._ALTERED)


async def test_a_migration_gives_way_to_a_backup_that_begins_with_it(released_schema, monkeypatch):
    store, upgrade = released_schema, command.upgrade
    monkeypatch.setattr(migrations, "_WAIT_SECONDS", 0)
    with psycopg.connect(store.url) as backup:

        def overtaken(*arguments):
            backup.execute("LOCK TABLE registry_subjects IN ACCESS SHARE MODE")
            upgrade(*arguments)

        monkeypatch.setattr(command, "upgrade", overtaken)
        with pytest.raises(StoreUnavailable, match="pg_dump"):
            await store.write(migrations.migrate, watermark=False)
    assert await store.read(migrations.revision) == "0005"
