"""Timeouts for the database of an external SQL catalog, which PyIceberg opens with SQLAlchemy."""

import sqlalchemy as sa


def with_timeouts(uri: str, seconds: float) -> str:
    """Give a PostgreSQL URI our driver, and the connection timeouts that it does not set."""
    url = sa.make_url(uri)
    if url.drivername.startswith("postgres"):
        limits = {
            "connect_timeout": str(max(2, int(seconds))),
            "tcp_user_timeout": str(int(seconds * 1000)),
            "keepalives_idle": "10",
        }
        url = url.set(drivername="postgresql+psycopg", query={**limits, **url.query})
    return url.render_as_string(hide_password=False)


def limit_statements(engine: sa.Engine, seconds: float) -> None:
    """Make PostgreSQL cancel any statement of `engine` that runs longer than this."""
    if engine.dialect.name == "postgresql":
        limit = f"SET LOCAL statement_timeout = {int(seconds * 1000)}"
        sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(limit))
