"""The migrations make the tables that the code defines, however many processes run them."""

import importlib
import subprocess
import sys
from pathlib import Path

import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import lakestream
from lakestream.metadata.migrations import VERSION_TABLE
from lakestream.metadata.schema import SCHEMA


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
