"""The compacted objects that zero-copy tables keep."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"

_NUMBERS = (
    *("log_id", "partition_number", "start_offset", "end_offset", "records", "size", "plain_size"),
    *("min_offset", "max_offset", "min_timestamp", "max_timestamp", "first_append_time"),
    *("append_time", "checksum", "dropped"),
)


def upgrade() -> None:
    # `pg_restore --clean` of an older dump leaves it, with pins of tables that the dump lacks.
    op.execute("DROP TABLE IF EXISTS pins")
    op.create_table(
        "pins",
        sa.Column("table_namespace", sa.Text, primary_key=True),
        sa.Column("table_name", sa.Text, primary_key=True),
        sa.Column("object_key", sa.Text, primary_key=True),
        *(sa.Column(name, sa.BigInteger, nullable=False, server_default="0") for name in _NUMBERS),
        sa.Column("shared", sa.Boolean, nullable=False),
        sa.Column("extents", sa.LargeBinary, nullable=False),
        sa.Column("row_groups", sa.LargeBinary, nullable=False),
    )
    op.create_index("pins_object", "pins", ["object_key"])
    op.create_index("pins_log", "pins", ["log_id"])
