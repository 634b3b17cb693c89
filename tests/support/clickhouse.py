"""A ClickHouse server for tests, and a reader of its tables that shares no code with the sink."""

import asyncio
import contextlib
import fcntl
import functools
import http.client
import io
import json
import subprocess
import sys

import pyarrow.parquet as pq

from tests.support import clickhouse_front
from tests.support.programs import cache_folder
from tests.support.servers import Server
from tests.support.waiting import until


class ClickHouse(Server):
    user, password = clickhouse_front.USER, clickhouse_front.PASSWORD

    def __init__(self, engine=None):
        """`engine` is a version of chdb-core to run in place of the pinned one."""
        super().__init__()
        if engine:
            self.variables["PYTHONPATH"] = str(_installed(engine))

    @property
    def dsn(self):
        return f"http://127.0.0.1:{self.port}"

    def command(self):
        return [sys.executable, "-P", clickhouse_front.__file__, str(self.port)]

    def answers(self):
        return self._gets("/ping")

    @contextlib.contextmanager
    def fault(self, name):
        until(lambda: self._gets(f"/fault/{name}"))
        try:
            yield
        finally:
            until(lambda: self._gets("/fault/none"))

    def execute(self, statement):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as client:
            client.request(
                "POST", "/", statement.encode(), {"Authorization": clickhouse_front.LOGIN}
            )
            answer = client.getresponse()
            body = answer.read()
        assert answer.status == 200, body
        return body

    def query(self, query):
        return [
            json.loads(row)
            for row in self.execute(f"{query}\n FORMAT JSONCompactEachRow").splitlines()
        ]

    def read(self, database, table):
        """As a user would: with FINAL where rows are replaced."""
        place = f"database = {_text(database)} AND table = {_text(table)}"
        comments = dict(self.query(f"SELECT name, comment FROM system.columns WHERE {place}"))
        if not comments:
            return None
        final = "FINAL" if "__row_version" in comments else ""
        data = self.execute(
            "SELECT * EXCEPT '^__row_(version|deleted)$'"
            f" FROM {quoted(database)}.{quoted(table)} {final}"
            " SETTINGS output_format_parquet_string_as_string = 0\n FORMAT Parquet"
        )
        rows = pq.read_table(io.BytesIO(data)).to_pylist(maps_as_pydicts="strict")
        binary = [
            (name, *path)
            for name, comment in comments.items()
            if comment.startswith("bytes")
            for path in json.loads(comment.removeprefix("bytes") or "[[]]")
        ]
        names = [set(path) - {"element"} for path in binary]
        return [_with_text(row, set(), names) for row in rows]

    def drop_databases(self):
        for (name,) in self.query("SELECT name FROM system.databases WHERE engine = 'Atomic'"):
            if name not in ("system", "default"):
                self.execute(f"DROP DATABASE {quoted(name)} SYNC")


def _installed(version):
    folder = cache_folder() / f"chdb-core-{version}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            install = ["install", "--quiet", "--no-deps", "--upgrade", "--target", folder]
            subprocess.run(
                [sys.executable, "-m", "pip", *install, f"chdb-core=={version}"], check=True
            )
            (folder / ".complete").touch()
    return folder


def sql_of(lake, server):
    """The function that runs a statement, in which `$db` stands for the lake's database."""

    async def run(statement):
        statement = statement.replace("$db", lake.namespace)
        ask = server.query if statement.startswith("SELECT") else server.execute
        return await asyncio.to_thread(ask, statement)

    return run


async def problem(lake):
    status = await lake.status()
    return status.state, status.message.partition("; retention")[0]


def quoted(name):
    return "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"


def _text(name):
    return f"unhex('{name.encode().hex()}')"


def _with_text(value, path, binary):
    """Strings arrive as bytes. Those that the column's comment does not call so are text."""
    if isinstance(value, dict):
        return {
            (key.decode() if isinstance(key, bytes) else key): _with_text(
                item, path | {key if isinstance(key, str) else "value"}, binary
            )
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_with_text(item, path, binary) for item in value]
    return value.decode() if isinstance(value, bytes) and path not in binary else value


@functools.cache
def shared():
    """Started at first need, and stopped when the process ends."""
    return ClickHouse().start()
