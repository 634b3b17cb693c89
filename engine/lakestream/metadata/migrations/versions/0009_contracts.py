"""The schema registry's contracts, configs and canonical forms."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    # `pg_restore --clean` of an older dump leaves these behind, with rows that it has undone.
    for table in ("registry_default_configs", "registry_forms"):
        op.execute(f"DROP TABLE IF EXISTS {table}")
    for table, name in ("registry_schemas", "contract"), ("registry_subjects", "config"):
        if all(each["name"] != name for each in sa.inspect(op.get_bind()).get_columns(table)):
            op.add_column(table, sa.Column(name, sa.Text))
    op.create_table(
        "registry_default_configs",
        sa.Column("namespace", sa.Text, primary_key=True),
        sa.Column("config", sa.Text, nullable=False),
    )
    op.create_table(
        "registry_forms",
        sa.Column("schema_id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("normalized", sa.Boolean, primary_key=True),
        sa.Column("own", sa.Text, nullable=False),
        sa.Column("printed", sa.Text, nullable=False),
    )
    op.create_index("registry_forms_own", "registry_forms", ["own"])
