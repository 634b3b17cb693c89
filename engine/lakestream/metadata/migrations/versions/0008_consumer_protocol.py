"""Groups of the consumer protocol, and what their members' heartbeats are checked against."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("groups", sa.Column("type", sa.Text, nullable=False, server_default="classic"))
    op.add_column("group_members", sa.Column("epoch", sa.Integer))
    op.add_column("group_members", sa.Column("is_classic", sa.Boolean))
    op.add_column("group_members", sa.Column("digest", sa.BigInteger))
