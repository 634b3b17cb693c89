"""Tells which database a metadata URL leads to, whatever the login and the settings in it."""

import hashlib
from typing import Any

from lakestream.api.errors import InvalidArgument


def settings_in(url: str) -> dict[str, Any]:
    """Parses the URL with libpq, so that `sslmode` and the rest mean what they mean to it."""
    from psycopg import ProgrammingError, conninfo

    try:
        return conninfo.conninfo_to_dict(url.strip())
    except (ProgrammingError, UnicodeError):
        # libpq's message quotes the URL, password and all.
        raise InvalidArgument(
            "libpq cannot read the metadata URL; percent-encode any special character in it"
        ) from None


def database_digest(url: str) -> str:
    """A digest that URLs share if they differ only in, say, their password or `sslmode`."""
    if not url.startswith(("postgresql://", "postgres://")):
        raise InvalidArgument("the metadata URL must begin with postgresql://")
    settings = settings_in(url)
    address = (
        *(settings.get(name) for name in ("host", "hostaddr", "service")),
        settings.get("port") or "5432",
        settings.get("dbname") or settings.get("user"),
        settings.get("options"),  # A search_path in it picks the schema.
    )
    return hashlib.sha256(repr(address).encode()).hexdigest()[:16]
