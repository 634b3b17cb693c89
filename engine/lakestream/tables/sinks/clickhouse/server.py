"""Talks to ClickHouse's HTTP interface, and quotes the names and texts that come from users."""

import json
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

import clickhouse_connect
import pyarrow as pa
from clickhouse_connect.driver.exceptions import ClickHouseError

from lakestream.api.units import MIB
from lakestream.tables.sink import TIMEOUT, CommitConflict, SinkUnavailable, TableUnusable

_PORTS = {"http": 8123, "https": 8443}
_TABLE_ALREADY_EXISTS, _ALTER_OF_COLUMN_IS_FORBIDDEN = "57", "524"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_UNSAFE = re.compile(r"""[\x00-\x1f\x7f\\'"`;]""")
# A balancer that chooses between two servers at random passes this many probes once in 2,048 tries.
_PROBES = 12
_PROBE_SECONDS = 300
_SERVER_NAME = "SELECT concat(displayName(), ' (', hostName(), ', ', toString(serverUUID()), ')')"
_IN_THE_CLOUD = "SELECT 1 FROM system.settings WHERE name = 'cloud_mode' AND value = '1'"

# The sink relies on these, so they are sent with every query: a user's profile may differ.
_SETTINGS = {
    "async_insert": 0,
    "final": 0,
    "flatten_nested": 0,
    "input_format_null_as_default": 1,
    "insert_deduplicate": 1,
    "max_insert_block_size": 1 << 20,
    "max_partitions_per_insert_block": 0,
    "max_query_size": 64 * MIB,
    "output_format_arrow_string_as_string": 0,
    "select_sequential_consistency": 1,
}


def identifier(name: str) -> str:
    return f"`{_escaped(name)}`"


def qualified(database: str, table: str) -> str:
    return f"{identifier(database)}.{identifier(table)}"


def literal(text: str) -> str:
    return f"'{_escaped(text)}'"


def _escaped(text: str) -> str:
    return _UNSAFE.sub(lambda found: f"\\x{ord(found[0]):02X}", text)


def arrow_stream(rows: pa.Table) -> bytes:
    """Serialize rows as a single Arrow batch, so that the server makes one block of them."""
    out = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_stream(out, rows.schema, options=options) as writer:
        writer.write_table(rows.combine_chunks())
    return bytes(out.getvalue())


class Server:
    """A client for one ClickHouse server. It connects at the first call, and threads share it."""

    def __init__(self, connection: Mapping[str, str]) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._client: Any = None
        self.holds_any_year = False  # else 1900 to 2299; known once connected
        self._probe_due = 0.0

    @property
    def version(self) -> tuple[int, ...]:
        """The year and month of the server's release. Asked each time, since it may be upgraded."""
        ((text,),) = self.rows("SELECT version()")
        return tuple(map(int, text.split(".")[:2]))

    def now_ms(self) -> int:
        ((now,),) = self.rows("SELECT toUnixTimestamp64Milli(now64())")
        return int(now)

    def check_single_server(self, *, at_once: bool = False) -> None:
        """Raise if new connections reach different servers. It probes only every few minutes."""
        if not at_once and time.monotonic() < self._probe_due:
            return
        with self._connected() as client:
            closing = {"fmt": "TabSeparatedRaw", "transport_settings": {"Connection": "close"}}
            servers = {
                client.raw_query(_SERVER_NAME, **closing).decode().strip() for _ in range(_PROBES)
            }
        # The replicas of ClickHouse Cloud share all their tables.
        if len(servers) > 1 and not self.rows(_IN_THE_CLOUD):
            self._probe_due = 0.0
            raise TableUnusable(
                "connection.dsn: it reaches several servers, which would each get some of the rows:"
                f" {', '.join(sorted(servers))}; give the address of one"
            )
        self._probe_due = time.monotonic() + _PROBE_SECONDS

    def execute(self, statement: str, **settings: object) -> None:
        with self._connected() as client:
            client.raw_query(statement, settings=settings)

    def rows(self, query: str) -> list[list[Any]]:
        with self._connected() as client:
            data = client.raw_query(query, fmt="JSONCompactEachRow")
        return [json.loads(line) for line in data.splitlines()]

    def arrow(self, query: str) -> pa.Table:
        with self._connected() as client:
            data = client.raw_query(query, fmt="ArrowStream")
        return pa.ipc.open_stream(data).read_all()

    def batches(self, query: str, **settings: object) -> Iterator[pa.RecordBatch]:
        """Yield a result of any size. It goes through a file, as the server waits for no reader."""
        with tempfile.TemporaryFile() as spool:
            with (
                self._connected() as client,
                client.raw_stream(query, settings=settings, fmt="ArrowStream") as body,
            ):
                shutil.copyfileobj(body, spool)
            spool.seek(max(0, spool.tell() - len(_END_OF_STREAM)))
            if spool.read() != _END_OF_STREAM:
                raise SinkUnavailable("ClickHouse: a query failed while it sent its result")
            spool.seek(0)
            yield from pa.ipc.open_stream(spool)

    def insert(self, table: str, rows: pa.Table, **settings: object) -> None:
        columns = ", ".join(map(identifier, rows.column_names))
        data = arrow_stream(rows)
        with self._connected() as client:
            client.raw_insert(f"{table} ({columns})", None, data, settings, "ArrowStream")

    def close(self) -> None:
        if self._client is not None:
            self._client.close()

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        try:
            # Threads do not queue behind a connection that hangs: each tries, and one is kept.
            client = self._client or self._connect()
            with self._lock:
                self._client = self._client or client
            yield self._client
        except ClickHouseError as error:
            text = str(error)
            code = re.search(r"Code: (\d+)", text)
            if code and code[1] == _TABLE_ALREADY_EXISTS:
                raise CommitConflict("the table was created meanwhile") from None
            cause = f"ClickHouse: {text[code.start() if code else 0 :]}"
            if code and code[1] == _ALTER_OF_COLUMN_IS_FORBIDDEN:
                raise TableUnusable(
                    "evolution: a column that orders or partitions the table cannot change; turn"
                    f" nullabilityRelax and widenType off, or set a new rebuildToken ({cause})"
                ) from None
            raise SinkUnavailable(cause) from None

    def _connect(self) -> Any:
        try:
            dsn = urlsplit(self._connection["dsn"].strip())
            if dsn.scheme not in _PORTS or not dsn.hostname or dsn.query:
                raise ValueError
            port = dsn.port or _PORTS[dsn.scheme]
        except ValueError:
            raise TableUnusable(
                "connection.dsn: it must be ClickHouse's HTTP interface with no options, such as"
                " http://clickhouse:8123 or https://clickhouse:8443"
            ) from None
        client = clickhouse_connect.get_client(
            interface=dsn.scheme,
            host=dsn.hostname,
            port=port,
            database=unquote(dsn.path.strip("/")) or None,
            username=self._connection.get("user") or unquote(dsn.username or "default"),
            password=self._connection.get("password") or unquote(dsn.password or ""),
            settings=dict(_SETTINGS),
            client_name="lakestream",
            compress=False,
            connect_timeout=int(TIMEOUT),
            send_receive_timeout=int(TIMEOUT),
            query_retries=0,
            autogenerate_session_id=False,
        )
        probe = "SELECT toString(toDate32OrZero('0001-01-01')) = '0001-01-01'"
        self.holds_any_year = client.raw_query(probe, fmt="TabSeparated").strip() == b"1"
        return client
