"""The processes that are alive, and the newest format each can read."""

import msgspec
import sqlalchemy as sa

from lakestream.api.values import Value
from lakestream.metadata import dialect
from lakestream.metadata.schema import members


class Process(Value, frozen=True):
    role: str
    broker_id: int = -1
    host: str = ""
    port: int = 0
    zone: str | None = None
    version: str = ""
    format: int = 0


def beat(connection: sa.Connection, member_id: str, member: Process, duration_ms: int) -> None:
    terms = {
        "expires": dialect.now(connection) + duration_ms,
        "body": msgspec.json.encode(member).decode(),
    }
    statement = dialect.insert(connection, members).values(id=member_id, **terms)
    connection.execute(statement.on_conflict_do_update(index_elements=["id"], set_=terms))


def leave(connection: sa.Connection, member_id: str) -> None:
    connection.execute(members.delete().where(members.c.id == member_id))


def live(connection: sa.Connection) -> dict[str, Process]:
    query = sa.select(members.c.id, members.c.body).order_by(members.c.expires)
    rows = connection.execute(query.where(members.c.expires > dialect.now(connection)))
    return {member_id: msgspec.json.decode(body, type=Process) for member_id, body in rows}
