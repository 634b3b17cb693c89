"""The built-in schema registry."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    state = op.create_table(
        "registry_state",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("last_schema_id", sa.Integer, nullable=False),
    )
    op.bulk_insert(state, [{"id": 1, "last_schema_id": 0}])
    op.create_table(
        "registry_schemas",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("fingerprint", sa.Text, nullable=False, unique=True),
        sa.Column("format", sa.Text, nullable=False),
        sa.Column("text", sa.Text, nullable=False),
    )
    op.create_table(
        "registry_references",
        sa.Column("schema_id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("subject", sa.Text, nullable=False),
        sa.Column("version", sa.Integer, nullable=False),
    )
    op.create_index("registry_references_target", "registry_references", ["subject", "version"])
    op.create_table(
        "registry_subjects",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("namespace", sa.Text),
        sa.Column("compatibility", sa.Text),
    )
    op.create_table(
        "registry_versions",
        sa.Column("subject", sa.Text, primary_key=True),
        sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("schema_id", sa.Integer, nullable=False),
        sa.Column("deleted", sa.Boolean, nullable=False),
    )
    op.create_index("registry_versions_schema", "registry_versions", ["schema_id"])
    op.create_table(
        "registry_defaults",
        sa.Column("namespace", sa.Text, primary_key=True),
        sa.Column("compatibility", sa.Text, nullable=False),
    )
