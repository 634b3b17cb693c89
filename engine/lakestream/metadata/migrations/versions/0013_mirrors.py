"""What mirrors remember of each log that they fill, and what they last reported."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"

_NUMBERS = ("leader_epoch", "last_offset", "last_timestamp", "complete_at", "missed")


def upgrade() -> None:
    # `pg_restore --clean` of an older dump leaves them, with rows that fit no log of that dump.
    for table in ("mirror_logs", "mirror_statuses"):
        op.execute(f"DROP TABLE IF EXISTS {table}")
    op.create_table(
        "mirror_logs",
        sa.Column("log_id", sa.BigInteger, primary_key=True, autoincrement=False),
        *(sa.Column(name, sa.BigInteger, nullable=False, server_default="0") for name in _NUMBERS),
        sa.Column("problem", sa.Text, nullable=False),
        sa.Column("stopped", sa.Boolean, nullable=False),
        sa.Column("may_lack_tombstones", sa.Boolean, nullable=False),
    )
    op.create_table(
        "mirror_statuses",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("reported_at", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("body", sa.Text, nullable=False),
    )
