"""The state machine, where the wire cannot show it."""

import pytest

from lakestream.api.transactions import (
    Arrival,
    ProducerEpoch,
    Refusal,
    State,
    Transaction,
    TransactionRefused,
)

PRODUCER = ProducerEpoch(7, 4)
FRESH = Arrival(0, 0)


def in_state(state):
    transaction = Transaction("t", "shop", ProducerEpoch(7, 3))
    if state is State.EMPTY:
        transaction.initialise(ProducerEpoch(7, 3), 1000, 0, None)
    else:
        transaction.add(ProducerEpoch(7, 3), 0, [1])
        transaction.end_epoch(ProducerEpoch(7, 3), state is State.COMMITTED, 0, None)
        transaction.complete()
    assert (transaction.state, transaction.producer) == (state, PRODUCER)
    return transaction


def refusal_of(step, *arguments):
    try:
        step(*arguments)
    except TransactionRefused as error:
        return error.refusal
    return None


@pytest.mark.parametrize(
    ("state", "retried_abort", "retried_commit"),
    [
        (State.EMPTY, Refusal.FENCED, Refusal.FENCED),
        (State.ABORTED, None, Refusal.WRONG_STATE),
        (State.COMMITTED, Refusal.WRONG_STATE, None),
    ],
)
def test_an_end_with_nothing_open_is_answered_as_kafka_does(state, retried_abort, retried_commit):
    transaction, retry = in_state(state), ProducerEpoch(7, 3)
    assert refusal_of(transaction.end_epoch, retry, False, 0, None) == retried_abort
    assert refusal_of(transaction.end_epoch, retry, True, 0, None) == retried_commit
    assert refusal_of(transaction.end_epoch, PRODUCER, True, 0, None) == Refusal.WRONG_STATE
    assert transaction == in_state(state)
    transaction.end_epoch(PRODUCER, False, 0, None)
    assert (transaction.state, transaction.producer.epoch) == (State.ABORTING, 5)


def test_a_request_that_arrived_before_the_transaction_began_is_not_part_of_it():
    transaction = in_state(State.COMMITTED)
    transaction.add(PRODUCER, 10_000, groups=["g"])
    held_up = Arrival(0, 900)
    assert refusal_of(transaction.end, PRODUCER, True, 10_500, held_up) == Refusal.LATE
    assert (
        refusal_of(transaction.admit_offsets, PRODUCER, "g", False, 10_500, held_up) == Refusal.LATE
    )
    transaction.end(PRODUCER, True, 11_000, held_up)
    assert transaction.state is State.COMMITTING


def test_a_clock_that_was_set_back_stops_no_commit():
    transaction = in_state(State.EMPTY)
    transaction.add(PRODUCER, 10_000, [1])
    transaction.end(PRODUCER, True, 5_000, FRESH)
    assert transaction.state is State.COMMITTING


def test_no_write_passes_while_an_abort_is_unfinished():
    transaction = in_state(State.EMPTY)
    transaction.add(PRODUCER, 0, [1])
    transaction.end(PRODUCER, False, 0, FRESH)
    for joins in (False, True):
        refusal = refusal_of(transaction.admit_batch, PRODUCER, 1, joins, 0, 0)
        assert refusal == Refusal.STILL_ABORTING


def test_a_replaced_producer_cannot_take_the_epoch_that_fenced_it():
    transaction = in_state(State.EMPTY)
    transaction.add(PRODUCER, 0, [1])
    assert not transaction.initialise(None, 1000, 0, None)
    transaction.complete()
    assert refusal_of(transaction.initialise, PRODUCER, 1000, 0, None) == Refusal.FENCED
    assert refusal_of(transaction.end_epoch, PRODUCER, False, 0, None) == Refusal.FENCED
