"""The built-in Iceberg catalog."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "iceberg_pointers",
        sa.Column("namespace", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("metadata_key", sa.Text, nullable=False),
        sa.Column("stream_namespace", sa.Text, nullable=False),
        sa.Column("topic", sa.Text, nullable=False),
    )
