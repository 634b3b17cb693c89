"""Transactional ids, and the records and offsets of their open transactions."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    # `pg_restore --clean` of an older dump leaves them, with rows that fit no log of that dump.
    for table in ("transactional_ids", "open_ranges", "staged_offsets"):
        op.execute(f"DROP TABLE IF EXISTS {table}")
    op.create_table(
        "transactional_ids",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("version", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("namespace", sa.Text, nullable=False, index=True),
        sa.Column("producer_id", sa.BigInteger, nullable=False, index=True),
        sa.Column("state", sa.Text, nullable=False, index=True),
        sa.Column("started_at", sa.BigInteger, nullable=False),
        sa.Column("due_at", sa.BigInteger, nullable=False, index=True),
        sa.Column("document", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "open_ranges",
        sa.Column("log_id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("first_offset", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("producer_id", sa.BigInteger, nullable=False, server_default="0"),
    )
    op.create_table(
        "staged_offsets",
        sa.Column("group_name", sa.Text, primary_key=True),
        sa.Column("producer_id", sa.BigInteger, primary_key=True),
        sa.Column("started_at", sa.BigInteger, primary_key=True),
        sa.Column("log_id", sa.BigInteger, primary_key=True),
        sa.Column("namespace", sa.Text, nullable=False),
        sa.Column("position", sa.BigInteger, nullable=False),
        sa.Column("leader_epoch", sa.Integer, nullable=False),
        sa.Column("note", sa.LargeBinary, nullable=False),
    )
    add = "ADD COLUMN"
    if op.get_bind().dialect.name == "postgresql":
        add += " IF NOT EXISTS"
    for name, default in (("open_offset", 2**63 - 1), ("aborted_records", 0)):
        op.execute(f"ALTER TABLE logs {add} {name} BIGINT NOT NULL DEFAULT {default}")
    op.execute(f"ALTER TABLE log_index {add} producer_id BIGINT")
