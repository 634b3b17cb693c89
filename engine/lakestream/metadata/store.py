"""Runs plain synchronous functions of a connection as transactions, off the event loop.

Every call ends: the server bounds statements and idle transactions, so a frozen process cannot hold
its locks, and a connection that stays silent is cut. Every write first checks that the database is
still the one this process has been using, and has not gone back in time.
"""

import asyncio
import contextlib
import math
import os
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, TypeVarTuple

import sqlalchemy as sa
from prometheus_client import Counter, Histogram

from lakestream.api.errors import Closed, MustStop, StoresNotPaired, StoreUnavailable
from lakestream.metadata import servers, transactions
from lakestream.metadata.cluster import identity
from lakestream.metadata.cluster.identity import ClusterRow, Identity
from lakestream.metadata.connections import POOL_SIZE, SqliteReserve, pool_for, sqlite_file
from lakestream.metadata.dialect import state_of
from lakestream.metadata.transactions import LIMITS, READS, CommitConnection

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Args = TypeVarTuple("_Args")
Watermark = bool | Callable[[_T], bool]

SECONDS = Histogram(
    "lakestream_metadata_transaction_duration_seconds",
    "Transactions on the metadata store.",
    ["kind"],
)
FAILURES = Counter(
    "lakestream_metadata_failures_total", "Transactions that the store failed.", ["kind"]
)

_RETRIED_STATES = ("40001", "40P01")  # A serialization failure and a deadlock.


class WaitForCut(Protocol):
    """Returns once the journal in the bucket has everything that was committed before the call."""

    async def __call__(self, *, at_once: bool = False) -> None: ...


class _UnknownServer(Exception):
    """A connection leads to a server that this process has not checked yet."""


class MetadataStore:
    """One process's access to the database: a pool, and threads for each kind of call."""

    def __init__(self, url: str, *, allow_read_only: bool = False) -> None:
        self.url = url
        self.identity: Identity | None = None  # Set once the stores are paired.
        self.failure: MustStop | None = None  # Once set, every call raises it.
        self.changed = False  # A write has asked for the watermark to rise.
        self.check_fence: Callable[[], Awaitable[None]] = _unfenced
        self.shipped: WaitForCut = _unjournalled
        # Passes a server that has taken another's place. It gets the time when that was first met.
        self.check_server: Callable[[float], Awaitable[None]] | None = None
        # Each writer's last commit that stored records, and when it was acknowledged.
        self.acknowledged: dict[str, tuple[int, float]] = {}
        self._servers: set[str] = set()
        self._met: dict[str, float] = {}
        self._checking_server = asyncio.Lock()
        self._pool = pool_for(url, "primary" if allow_read_only else "read-write")
        self._reserve = SqliteReserve(file) if (file := sqlite_file(url)) else None
        self.is_postgresql = self._pool.dialect.name == "postgresql"
        self._threads = {
            "read": ThreadPoolExecutor(4, "metadata-read"),
            "write": ThreadPoolExecutor(POOL_SIZE - 4, "metadata-write"),
            "commit": ThreadPoolExecutor(2, "metadata-commit"),
            "scan": ThreadPoolExecutor(2, "metadata-scan"),
            "bulk": ThreadPoolExecutor(1, "metadata-bulk"),
        }
        # SQLite has one writer, and its own wait for the lock sleeps in steps.
        self._write_lock = contextlib.nullcontext() if self.is_postgresql else threading.Lock()
        self._closed = False

    async def read(
        self, act: Callable[Concatenate[sa.Connection, _P], _T], *args: _P.args, **kw: _P.kwargs
    ) -> _T:
        """Runs `act`, which only reads. On PostgreSQL each statement has its own snapshot."""
        return await self._call("read", lambda connection: act(connection, *args, **kw))

    async def scan(self, act: Callable[[sa.Connection, *_Args], _T], *args: *_Args) -> _T:
        """A `read` that may take minutes, and whose statements share one snapshot."""
        return await self._call("scan", lambda connection: act(connection, *args))

    async def check(self, act: Callable[[sa.Connection, *_Args], _T], *args: *_Args) -> _T:
        """A `read` that decides whether the database may be used, so that commits wait for it."""
        return await self._dispatch("read", lambda c: act(c, *args), "commit", any_server=True)

    async def write_bulk(self, act: Callable[[sa.Connection, *_Args], _T], *args: *_Args) -> _T:
        """A `write` that may take minutes. It leaves the watermark alone."""
        return await self._call("bulk", lambda connection: act(connection, *args))

    async def write(
        self, act: Callable[[sa.Connection, *_Args], _T], *args: *_Args, watermark: Watermark[_T]
    ) -> _T:
        """Runs `act` as a transaction. A deadlock runs it again, so it must have no other effect.

        `watermark` says whether a restore that undoes this write must be noticed, as for one that
        issues an id or hides records. If so, the cluster's watermark rises soon after. A function
        decides it from the result.
        """
        result = await self._call("write", lambda connection: act(connection, *args))
        self._note(watermark, result)
        return result

    async def commit(
        self, act: Callable[[CommitConnection, *_Args], _T], *args: *_Args, watermark: Watermark[_T]
    ) -> _T:
        """A `write` that producers wait for: it has threads of its own and tighter limits.

        `act` begins the transaction and checks the identity. It may commit too, so it must be safe
        to run again after a lost reply.
        """
        if self._reserve:
            # Less than an upload needs, so that an object that was stored can be committed.
            self._reserve.require_room(0, share=0.5)
        # Before, so that a recovery finds the objects of every offset that a reader may see.
        await self.check_fence()
        result = await self._call(
            "commit", lambda connection: act(CommitConnection(connection, self.identity), *args)
        )
        self._note(watermark, result)
        # After, so that a process that was frozen meanwhile acknowledges nothing.
        await self.check_fence()
        return result

    async def keep_room(self) -> None:
        """On a tight volume, keeps SQLite's reserve and gives its unused pages back."""
        if reserve := self._reserve:
            await asyncio.to_thread(reserve.keep)
            release = reserve.release_pages
            while reserve.worth_freeing() < math.inf and await self.read(release, self._write_lock):
                pass

    async def read_cluster(self) -> ClusterRow:
        """The cluster's row, checked as a write would check it."""
        assert self.identity
        return await self.read(identity.load_checked, self.identity)

    async def aclose(self) -> None:
        self._closed = True

        def release() -> None:
            for threads in self._threads.values():
                threads.shutdown()
            self._pool.dispose()

        await asyncio.to_thread(release)

    def _note(self, watermark: Watermark[_T], result: _T) -> None:
        self.changed |= watermark(result) if callable(watermark) else watermark

    async def _call(self, kind: str, act: Callable[[sa.Connection], _T]) -> _T:
        while True:
            try:
                return await self._dispatch(kind, act, kind, any_server=not self.check_server)
            except _UnknownServer as unknown:
                server = str(unknown)
            await self._admit(server, LIMITS[kind][0])

    async def _admit(self, server: str, seconds: float) -> None:
        assert self.check_server
        met = self._met.setdefault(server, time.monotonic())
        try:
            async with asyncio.timeout(seconds), self._checking_server:
                if server not in self._servers:
                    await self.check_server(met)
                    self._servers.add(server)
        except TimeoutError:
            raise StoreUnavailable(
                "the metadata store has a new server, which is not yet known to lack nothing"
            ) from None

    async def _dispatch(
        self, kind: str, act: Callable[[sa.Connection], _T], threads: str, *, any_server: bool
    ) -> _T:
        """Runs `act` on a thread. `threads` may name another kind, to use its threads and limit."""
        if self._closed:
            raise Closed("the engine is closed")
        if self.failure:
            raise self.failure
        loop, canceller, started = asyncio.get_running_loop(), _Canceller(), time.perf_counter()
        timer = loop.call_later(LIMITS[threads][0], canceller.cut)

        answer: asyncio.Future[_T] = loop.create_future()

        def finish(running: Future[_T]) -> None:
            # The timer outlives a cancelled caller, so the thread always comes free.
            timer.cancel()
            if answer.cancelled():
                return
            if error := running.exception():
                answer.set_exception(error)
            else:
                answer.set_result(running.result())

        def hand_over(running: Future[_T]) -> None:
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(finish, running)

        running = self._threads[threads].submit(self._run, kind, act, canceller, any_server)
        running.add_done_callback(hand_over)
        try:
            return await answer
        except StoreUnavailable:
            FAILURES.labels(kind).inc()
            raise
        except MustStop as failure:
            if self.identity:
                self.failure = failure
            raise
        finally:
            SECONDS.labels(kind).observe(time.perf_counter() - started)

    def _run(
        self,
        kind: str,
        act: Callable[[sa.Connection], _T],
        canceller: "_Canceller",
        any_server: bool,
    ) -> _T:
        attempts = 0
        while True:
            attempts += 1
            committing = False
            try:
                canceller.check()
                lock = contextlib.nullcontext() if kind in READS else self._write_lock
                with lock, self._pool.connect() as connection, canceller.using(connection):
                    if (server := servers.last_seen(connection)) not in self._servers:
                        if not any_server:
                            raise _UnknownServer(server)
                        if not self.check_server:
                            self._servers.add(server)
                    if kind != "commit":
                        transactions.begin(connection, kind, self.identity)
                    result = act(connection)
                    committing = kind not in READS
                    connection.commit()
                    return result
            except servers.ServerChanged:
                continue
            except sa.exc.DBAPIError as error:
                # A connection that died in the pool fails before anything is committed, and a
                # commit may always be sent again.
                stale = error.connection_invalidated and not committing
                if attempts < 3 and (stale or state_of(error) in _RETRIED_STATES):
                    continue
                if kind != "commit" and self._reserve and self._reserve.draw_for(error, committing):
                    continue
                if translated := self._translated(error, kind, canceller):
                    raise translated from None
                raise

    def _translated(
        self, error: sa.exc.DBAPIError, kind: str, canceller: "_Canceller"
    ) -> Exception | None:
        """The error to raise for a failure of the database, or None for a bug in our SQL."""
        cause = " ".join(str(error.orig).split())[:400]
        # A commit calls functions, which are lost with the tables.
        missing = state_of(error) == "42P01" or (state_of(error) == "42883" and kind == "commit")
        if self.identity and (missing or cause.startswith("no such table")):
            return StoresNotPaired(f"the database has lost its tables ({cause}); restore it")
        if canceller.is_cut:
            cause = "no answer in time"
        mistakes = (sa.exc.IntegrityError, sa.exc.DataError, sa.exc.ProgrammingError)
        if isinstance(error, mistakes) and state_of(error) != "42501":
            return None
        return StoreUnavailable(f"the metadata store failed: {cause}")


async def _unfenced() -> None:
    """A store that is paired with no object store has no fence."""


async def _unjournalled(*, at_once: bool = False) -> None:
    """Nor has it a journal."""


class _Canceller:
    """Lets the event loop cut the connection that a thread is blocked on."""

    def __init__(self) -> None:
        self.is_cut = False
        self._lock = threading.Lock()
        self._driver: Any = None

    def check(self) -> None:
        if self.is_cut:
            raise StoreUnavailable("the metadata store failed: no answer in time")

    @contextlib.contextmanager
    def using(self, connection: sa.Connection) -> Iterator[None]:
        self.check()
        if connection.dialect.name == "postgresql":
            self._driver = connection.connection.driver_connection
        try:
            yield
        finally:
            with self._lock:
                self._driver = None

    def cut(self) -> None:
        with self._lock:
            self.is_cut = True
            if self._driver is not None and not self._driver.closed:
                with (
                    contextlib.suppress(Exception),
                    socket.socket(fileno=os.dup(self._driver.fileno())) as duplicate,
                ):
                    duplicate.shutdown(socket.SHUT_RDWR)
