"""Alembic's entry point."""

from alembic import context

from lakestream.metadata.migrations import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
