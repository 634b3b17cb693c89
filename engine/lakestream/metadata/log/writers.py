"""Looks up the last commit of each writer of appends."""

import sqlalchemy as sa

from lakestream.metadata.schema import writers


def lacks_any(connection: sa.Connection, commits: dict[str, int]) -> bool:
    """Whether one of these writers has not come as far as the commit of that number."""
    reached = (
        sa.exists().where(writers.c.id == name, writers.c.sequence >= number)
        for name, number in commits.items()
    )
    return not all(connection.execute(sa.select(*reached)).one())
