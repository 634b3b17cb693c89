"""Groups of the consumer protocol, and what their members' heartbeats are checked against."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    for table, column in (
        ("groups", sa.Column("type", sa.Text, nullable=False, server_default="classic")),
        ("group_members", sa.Column("epoch", sa.Integer)),
        ("group_members", sa.Column("is_classic", sa.Boolean)),
        ("group_members", sa.Column("digest", sa.BigInteger)),
    ):
        present = sa.inspect(op.get_bind()).get_columns(table)
        if all(each["name"] != column.name for each in present):
            op.add_column(table, column)
