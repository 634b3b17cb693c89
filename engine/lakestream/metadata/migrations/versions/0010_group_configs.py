"""The configs of consumer groups."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    # `pg_restore --clean` of an older dump leaves it behind, with rows that it has undone.
    op.execute("DROP TABLE IF EXISTS group_configs")
    op.create_table(
        "group_configs",
        sa.Column("namespace", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("session_timeout_ms", sa.Integer),
        sa.Column("heartbeat_interval_ms", sa.Integer),
    )
