"""Takes the steps of `api/transactions.py`, each as one transaction of the metadata store.

Locks are taken in this order: the transactional id, the cluster's row, groups, logs.

A commit is whole in one step: its outcome, its offsets and the stable offset of every log. An abort
may take several, since it removes entries. Whoever next locks the id goes on with it.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

import msgspec
import sqlalchemy as sa

from lakestream.api import transactions as rules
from lakestream.api.transactions import (
    Arrival,
    Caller,
    ProducerEpoch,
    Refusal,
    State,
    Transaction,
    TransactionRefused,
)
from lakestream.groups.classic import GroupErrorCode
from lakestream.groups.offsets import Commit
from lakestream.metadata import dialect, schema
from lakestream.metadata.cluster import formats, identity
from lakestream.metadata.log import transactional_ids as ids
from lakestream.metadata.log import undecided
from lakestream.transactions.sql import offsets


@dataclass
class Result:
    """What came of a step."""

    age_ms: float  # Of its request, once the id was locked.
    producer: ProducerEpoch = field(init=False)  # The id's, afterwards.
    again: bool = False  # An abort is in its way, or unfinished: take the step again.
    decided: State | None = None  # COMMITTING or ABORTING, if this step decided a transaction.
    released: undecided.Released = field(default_factory=dict)
    group_error: GroupErrorCode | None = None


_Step = Callable[[Transaction, int, Result], None]  # It gets the time, and may add to the result.


def initialise(
    connection: sa.Connection,
    caller: Caller,
    namespace: str,
    known: ProducerEpoch | None,
    timeout_ms: int,
) -> Result:
    """Creates the id in `namespace` if it is new, and gives it its next producer."""
    while not ids.lock(connection, [caller.id]):
        formats.require(connection, rules.FORMAT)
        producer = ProducerEpoch(_new_producer_id(connection), -1)
        if not ids.make_room(connection, namespace, dialect.now_ms(connection)):
            raise TransactionRefused(Refusal.TOO_MANY_IDS)
        ids.create(connection, Transaction(caller.id, namespace, producer))

    def step(transaction: Transaction, now: int, result: Result) -> None:
        new_id = partial(_new_producer_id, connection)
        result.again = not transaction.initialise(known, timeout_ms, now, new_id)

    return _take(connection, caller, step)


def add(
    connection: sa.Connection,
    caller: Caller,
    producer: ProducerEpoch,
    log_ids: Collection[int],
    groups: Collection[str],
    connection_id: int,
) -> Result:
    def step(transaction: Transaction, now: int, _: Result) -> None:
        transaction.add(producer, now, log_ids, groups, connection_id)

    return _take(connection, caller, step)


def stage(
    connection: sa.Connection, caller: Caller, producer: ProducerEpoch, commit: Commit
) -> Result:
    def step(transaction: Transaction, now: int, result: Result) -> None:
        arrival = Arrival(commit.connection_id, result.age_ms)
        transaction.admit_offsets(producer, commit.identity.group, caller.joins, now, arrival)
        result.group_error = offsets.stage(connection, transaction, commit)

    return _take(connection, caller, step, commit.age_ms)


def end(
    connection: sa.Connection,
    caller: Caller,
    producer: ProducerEpoch,
    commit: bool,
    connection_id: int,
    age_ms: Callable[[], float],
) -> Result:
    def step(transaction: Transaction, now: int, result: Result) -> None:
        if caller.joins:
            transaction.end_epoch(producer, commit, now, partial(_new_producer_id, connection))
        else:
            transaction.end(producer, commit, now, Arrival(connection_id, result.age_ms))

    return _take(connection, caller, step, age_ms)


def abort_in(
    connection: sa.Connection, caller: Caller, producer: ProducerEpoch, log_ids: Collection[int]
) -> Result:
    """Aborts the producer's whole transaction, if it is open in one of the logs."""

    def step(transaction: Transaction, now: int, _: Result) -> None:
        if not transaction.logs.keys().isdisjoint(log_ids):
            if producer != transaction.producer:
                raise TransactionRefused(Refusal.FENCED)
            transaction.force_abort(now, partial(_new_producer_id, connection), may_resume=True)

    return _take(connection, caller, step)


def abort_overdue(connection: sa.Connection, name: str, regardless: bool = False) -> Result:
    """Aborts the open transaction if it has timed out, or `regardless` of that."""

    def step(transaction: Transaction, now: int, _: Result) -> None:
        if transaction.state is State.ONGOING and (regardless or transaction.due_at <= now):
            transaction.force_abort(now, partial(_new_producer_id, connection), may_resume=True)

    return _take(connection, Caller(name, None), step)


def forget_all(connection: sa.Connection) -> None:
    """Removes every id, of which none may have a transaction open."""
    connection.execute(schema.transactional_ids.delete())


def _take(
    connection: sa.Connection, caller: Caller, step: _Step, age_ms: Callable[[], float] = float
) -> Result:
    transaction = ids.lock(connection, [caller.id]).get(caller.id)
    if transaction is None:
        raise TransactionRefused(Refusal.UNKNOWN_PRODUCER)
    transaction.authorize(caller)
    # The age is read before the clock, so that a pause in between never makes a request look older.
    result, now = Result(age_ms=age_ms()), dialect.now_ms(connection)
    before = msgspec.msgpack.encode(transaction)
    if transaction.state is State.ABORTING:
        result.again = True
    else:
        step(transaction, now, result)
        if transaction.state in (State.COMMITTING, State.ABORTING):
            result.decided = transaction.state
    if transaction.state is State.COMMITTING:
        offsets.promote(connection, transaction, now)
        result.released = undecided.commit(connection, transaction)
        transaction.complete()
    elif transaction.state is State.ABORTING:
        offsets.discard(connection, transaction)
        result.released = undecided.abort_some(connection, transaction)
        if transaction.written:
            result.again = True
        else:
            transaction.complete()
    if msgspec.msgpack.encode(transaction) != before:
        ids.save(connection, [transaction])
    result.producer = transaction.producer
    return result


def _new_producer_id(connection: sa.Connection) -> int:
    return identity.advance(connection, next_producer_id=1).next_producer_id - 1
