"""The journal's outbox, its position, and the cuts that are on their way to the bucket."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

_NUMBERS = (
    *("generation", "cut", "cut_id", "cut_time", "first_txn", "recovery"),
    *("checkpoint_time", "checkpoint_size", "checkpoint_cut", "kept_cut", "shipped_size"),
    *("checkpoint_inline", "kept_size"),
)


def upgrade() -> None:
    # `pg_restore --clean` of an older dump leaves them, to vouch for rows that it lacks.
    for table in ("journal_outbox", "journal_position", "journal_uploads"):
        op.execute(f"DROP TABLE IF EXISTS {table}")
    if op.get_bind().dialect.name == "postgresql":
        txn = "BIGINT NOT NULL"
    else:
        txn = "INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT"
    others = "time BIGINT NOT NULL, name TEXT NOT NULL, keys TEXT NOT NULL"
    op.execute(f"CREATE TABLE journal_outbox (txn {txn}, {others})")
    op.create_index("journal_outbox_txn", "journal_outbox", ["txn"])
    op.create_table(
        "journal_position",
        sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("triggers", sa.Text, nullable=False, server_default=""),
        sa.Column("server", sa.Text, nullable=False, server_default=""),
        *(sa.Column(name, sa.BigInteger, nullable=False, server_default="0") for name in _NUMBERS),
    )
    op.execute("INSERT INTO journal_position (id) VALUES (1)")
    op.create_table(
        "journal_uploads",
        sa.Column("cut_id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("expires", sa.BigInteger, nullable=False, server_default="0"),
    )
