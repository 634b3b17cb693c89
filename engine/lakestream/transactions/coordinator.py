"""Serves the requests about transactions that reach one broker, and aborts those that time out.

No broker owns a transactional id: the metadata store holds them all, and decides every step.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Collection

from prometheus_client import Counter, Gauge

from lakestream.api import transactions as rules
from lakestream.api.transactions import (
    Caller,
    ProducerEpoch,
    Refusal,
    State,
    Transaction,
    TransactionRefused,
)
from lakestream.auth.acl import BoundAccess
from lakestream.groups.classic import GroupError, authorize
from lakestream.groups.offsets import Commit
from lakestream.metadata.log import transactional_ids as ids
from lakestream.metadata.log.transactional_ids import Filter, Listing
from lakestream.metadata.store import MetadataStore
from lakestream.runtime.tasks import map_bounded, repeat, running
from lakestream.storage.read.tail import Tail
from lakestream.transactions.sql import offsets, steps
from lakestream.transactions.sql.offsets import StableOffsets

__all__ = ["Filter", "Listing", "TransactionCoordinator", "caller_of"]

logger = logging.getLogger(__name__)

# Seconds between looks for timeouts: while transactions are in use, and otherwise.
BUSY_SWEEP, IDLE_SWEEP = 1.0, 10.0
_AT_ONCE = 3  # Of the store's connections. The rest are left to groups and logs.
_PAGE = 1000

ENDED = Counter("lakestream_transactions_total", "Transactions that have ended.", ["outcome"])
OPEN = Gauge("lakestream_transactions_open", "Open transactions of the whole cluster.")
OLDEST = Gauge(
    "lakestream_transaction_oldest_age_seconds", "The age of the cluster's oldest open transaction."
)


def caller_of(access: BoundAccess, name: str, joins: bool = False) -> Caller:
    """Refuses what needs no look at the store. Each step then checks the id's namespace."""
    if not access.transaction(name, None):
        raise TransactionRefused(Refusal.FORBIDDEN)
    if not rules.is_id(name):
        raise TransactionRefused(Refusal.BAD_ID)
    return Caller(name, None if access.unrestricted else access.namespace, joins)


class TransactionCoordinator:
    """The service that the transaction handlers call. It sweeps inside its `running` block.

    After `StoreUnavailable` a step may have been taken, and to repeat it is safe.
    """

    def __init__(self, store: MetadataStore, tail: Tail) -> None:
        self._store, self._tail = store, tail
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._used_at = self._swept_at = -math.inf

    def note_use(self) -> None:
        """Says that a request may have begun a transaction, whose timeout needs watching."""
        self._used_at = time.monotonic()

    async def initialise(
        self, caller: Caller, namespace: str, known: ProducerEpoch | None, timeout_ms: int
    ) -> ProducerEpoch:
        """Fences the id's last producer, and returns once its open transaction is aborted."""
        if not 0 < timeout_ms <= rules.MAX_TIMEOUT_MS:
            raise TransactionRefused(Refusal.BAD_TIMEOUT)
        result = await self._take("fenced", steps.initialise, caller, namespace, known, timeout_ms)
        return result.producer

    async def add(
        self,
        caller: Caller,
        producer: ProducerEpoch,
        log_ids: Collection[int],
        groups: Collection[str],
        connection_id: int,
    ) -> None:
        await self._take("", steps.add, caller, producer, log_ids, groups, connection_id)

    async def stage(self, caller: Caller, producer: ProducerEpoch, commit: Commit) -> None:
        if code := (await self._take("", steps.stage, caller, producer, commit)).group_error:
            raise GroupError(code)

    async def end(
        self,
        caller: Caller,
        producer: ProducerEpoch,
        commit: bool,
        connection_id: int,
        age_ms: Callable[[], float],
    ) -> ProducerEpoch:
        """Commits or aborts, and returns the producer of the next transaction."""
        arguments = caller, producer, commit, connection_id, age_ms
        return (await self._take("aborted", steps.end, *arguments)).producer

    async def abort_in(
        self, access: BoundAccess, producer: ProducerEpoch, log_ids: Collection[int]
    ) -> None:
        """Aborts the producer's whole transaction, if it is open in one of the logs."""
        if name := await self._store.read(ids.name_of, producer.producer_id):
            await self._take("fenced", steps.abort_in, caller_of(access, name), producer, log_ids)

    async def describe(self, caller: Caller) -> Transaction | None:
        if transaction := await self._store.read(ids.load, caller.id):
            transaction.authorize(caller)
        return transaction

    async def listings(self, access: BoundAccess, wanted: Filter) -> AsyncIterator[list[Listing]]:
        """Yields, a page at a time, the ids that the caller may see."""
        namespace, after = None if access.unrestricted else access.namespace, ""
        while True:
            page = await self._store.read(ids.list_page, namespace, wanted, after, _PAGE)
            yield [each for each in page if access.transaction(each.id, each.namespace)]
            if len(page) < _PAGE:
                return
            after = page[-1].id

    async def stable_offsets(
        self, access: BoundAccess, group: str, log_ids: Collection[int] | None
    ) -> StableOffsets:
        """Returns a group's offsets, and the logs in which an open transaction may change them."""
        found = await self._store.read(offsets.fetch, group, log_ids)
        authorize(access, group, found.owner)
        return found

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with running(repeat("aborting overdue transactions", BUSY_SWEEP, self._sweep_if_due)):
            yield

    async def sweep(self) -> None:
        """Aborts what has timed out, finishes aborts that a broker left, and removes idle ids."""
        survey = await self._store.read(ids.survey)
        OPEN.set(survey.open)
        OLDEST.set(survey.oldest_ms / 1000)
        if survey.open:
            self.note_use()
        if survey.any_due:
            names = await self._store.read(ids.open_names, _PAGE, due=True)
            await map_bounded(names, self._time_out, _AT_ONCE - 1)
            if await self._store.write(ids.expire, _PAGE, watermark=False) == _PAGE:
                self.note_use()

    async def _sweep_if_due(self) -> None:
        now = time.monotonic()
        if now - self._used_at < IDLE_SWEEP or now - self._swept_at >= IDLE_SWEEP:
            self._swept_at = now
            await self.sweep()

    async def _time_out(self, name: str) -> None:
        with contextlib.suppress(TransactionRefused):  # The id is gone.
            await self._take("timed_out", steps.abort_overdue, name)

    async def _take(
        self,
        cause_of_abort: str,
        step: Callable[..., steps.Result],
        caller: Caller | str,
        *args: object,
    ) -> steps.Result:
        self.note_use()
        while True:
            # As for an append: a process that a recovery has fenced off confirms nothing.
            await self._store.check_fence()
            async with self._turns:
                result = await self._store.write(step, caller, *args, watermark=True)
            self._tail.announce_stable(result.released)
            if result.decided:
                outcome = "committed" if result.decided is State.COMMITTING else cause_of_abort
                ENDED.labels(outcome).inc()
                if outcome == "timed_out":
                    logger.info("Aborted the transaction of %r, which had timed out", caller)
            if not result.again:
                await self._store.check_fence()
                return result
