"""Alembic runs this file to apply the migrations, on the connection that `migrate` gives it."""

from alembic import context

from lakestream.metadata.migrations import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
