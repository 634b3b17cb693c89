"""Lists the cluster's live processes by their heartbeats, in the table `members`."""

import msgspec
import sqlalchemy as sa

from lakestream.api.values import Value
from lakestream.metadata import dialect
from lakestream.metadata.schema import members


class Process(Value, frozen=True):
    """One role of one process. `format` is the newest cluster format that it can read."""

    role: str
    broker_id: int = -1
    host: str = ""
    port: int = 0
    zone: str | None = None
    version: str = ""
    format: int = 0


def beat(
    connection: sa.Connection, process_id: str, process: Process, lifetime_ms: int
) -> list[Process]:
    """Records a heartbeat, and returns the live processes."""
    values = {
        "expires": dialect.now(connection) + lifetime_ms,
        "body": msgspec.json.encode(process).decode(),
    }
    statement = dialect.insert(connection, members).values(id=process_id, **values)
    connection.execute(statement.on_conflict_do_update(index_elements=["id"], set_=values))
    return live(connection)


def leave(connection: sa.Connection, process_id: str) -> None:
    connection.execute(members.delete().where(members.c.id == process_id))


def live(connection: sa.Connection) -> list[Process]:
    query = sa.select(members.c.body).order_by(members.c.expires)
    bodies = connection.scalars(query.where(members.c.expires > dialect.now(connection)))
    return [msgspec.json.decode(body, type=Process) for body in bodies]
