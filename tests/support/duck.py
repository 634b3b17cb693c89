"""DuckDB as an independent reader of Iceberg and Delta tables. It never downloads anything."""

import functools
from importlib.resources import files
from urllib.parse import urlsplit

import duckdb

_NEEDS = {"iceberg": ("avro", "httpfs", "iceberg"), "delta": ("httpfs", "delta")}


def literal(text):
    return "'" + str(text).replace("'", "''") + "'"


def quoted(*names):
    return ".".join('"' + name.replace('"', '""') + '"' for name in names)


def connect(*formats, s3=None):
    """A connection in UTC that reads `formats` (Iceberg by default).

    `s3` holds the AWS_* variables of a local server, as `environment` of the `s3` fixture does.
    """
    db = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "threads": 1,
        }
    )
    for name in dict.fromkeys(n for f in formats or ("iceberg",) for n in _NEEDS[f]):
        folder = files(f"duckdb_extension_{name}") / "extensions" / f"v{duckdb.__version__}"
        db.execute(f"LOAD {literal(folder / f'{name}.duckdb_extension')}")
    db.execute("SET TimeZone = 'UTC'")
    if s3:
        endpoint = urlsplit(s3["AWS_ENDPOINT_URL"])
        db.execute(
            f"""CREATE SECRET (TYPE s3, URL_STYLE 'path', ENDPOINT {literal(endpoint.netloc)},
            USE_SSL {endpoint.scheme == "https"},
            REGION {literal(s3.get("AWS_REGION", "us-east-1"))},
            KEY_ID {literal(s3["AWS_ACCESS_KEY_ID"])},
            SECRET {literal(s3["AWS_SECRET_ACCESS_KEY"])})"""
        )
    return db


def shared(*formats):
    """A cursor of one connection for the whole process: loading the extensions takes a while."""
    cursor = _connected(*formats).cursor()
    cursor.execute("SET TimeZone = 'UTC'")
    return cursor


_connected = functools.cache(connect)


def attach(db, url, *, name="lake", token=None):
    """Attach an Iceberg REST catalog, such as http://127.0.0.1:8080/iceberg."""
    login = f"TOKEN {literal(token)}" if token else "AUTHORIZATION_TYPE 'none'"
    db.execute(
        f"""ATTACH '' AS {quoted(name)} (TYPE iceberg, ENDPOINT {literal(url)}, {login},
        ACCESS_DELEGATION_MODE 'none')"""
    )
    return db


def iceberg_scan(metadata_location):
    """What goes after FROM to read the table that a metadata file describes."""
    return f"iceberg_scan({literal(metadata_location)})"


def delta_scan(location):
    return f"delta_scan({literal(location)})"


def rows(db, query):
    """The result of `query`, a dict for each row."""
    result = db.execute(query)
    names = [column[0] for column in result.description]
    return [dict(zip(names, row, strict=True)) for row in result.fetchall()]
