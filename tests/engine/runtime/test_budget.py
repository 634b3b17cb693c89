import asyncio
import random

import pytest

from lakestream.runtime.budget import Budget, Reservation


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


async def take(reservation, size):
    await reservation.wait()
    reservation.charge(size)


async def spent_budget():
    budget = Budget(100)
    reservations = [Reservation(budget), Reservation(budget)]
    for reservation in reservations:
        await take(reservation, 100)
    return budget, reservations


async def test_only_one_reservation_may_overdraw():
    budget, (_, overdrawn) = await spent_budget()
    waiter = asyncio.create_task(take(Reservation(budget), 1))
    await take(overdrawn, 50)
    await settle()
    assert (budget.used, budget.contended, waiter.done()) == (250, True, False)
    overdrawn.release()
    await waiter
    assert (budget.used, budget.contended) == (101, False)


async def test_waiters_are_served_in_order_and_one_that_left_is_skipped():
    budget, reservations = await spent_budget()
    served = []

    async def wait(name):
        await take(Reservation(budget), 1)
        served.append(name)

    waiters = [asyncio.create_task(wait(name)) for name in "abc"]
    await settle()
    for reservation in reservations:
        reservation.release()
    waiters[0].cancel()
    await wait("late")
    assert served == ["b", "c", "late"]


async def test_a_request_that_has_begun_goes_before_new_ones():
    budget, served = Budget(100), []
    begun, others = Reservation(budget), [Reservation(budget), Reservation(budget)]
    for reservation, size in zip([begun, *others], (1, 100, 100), strict=True):
        await take(reservation, size)

    async def wait(name, reservation):
        await take(reservation, 1)
        served.append(name)

    waiters = [
        asyncio.create_task(wait(*each))
        for each in [("new", Reservation(budget)), ("begun", begun)]
    ]
    await settle()
    for reservation in others:
        reservation.release()
    await asyncio.wait(waiters)
    assert served == ["begun", "new"]


async def test_half_read_requests_never_deadlock_or_pass_the_bound():
    budget, rng, peak = Budget(1000), random.Random(1), 0

    async def request(chunks):
        nonlocal peak
        reservation = Reservation(budget)
        for _ in range(chunks):
            await take(reservation, 100)
            peak = max(peak, budget.used)
            await asyncio.sleep(0)
        reservation.release()

    await asyncio.gather(*(request(rng.randint(1, 8)) for _ in range(300)))
    assert budget.used == 0
    assert 1000 < peak <= 1000 + 100 + 800


def start(budget, size, served):
    """A task that waits for the bytes, and then keeps them."""

    async def work():
        await budget.wait_for(size)
        budget.charge(size)
        served.append(size)

    return asyncio.create_task(work())


async def test_a_small_size_does_not_overtake_a_large_one_that_waits():
    budget, served = Budget(100), []
    budget.charge(60)
    waiters = [start(budget, size, served) for size in (70, 10, 30)]
    await settle()
    assert (served, budget.has_room(1)) == ([], False)
    budget.refund(60)
    await settle()
    assert served == [70, 10]
    budget.refund(10)
    await asyncio.wait(waiters)
    assert (served, budget.used) == ([70, 10, 30], 100)


async def test_more_than_the_limit_is_held_only_alone():
    budget, served = Budget(100), []
    async with budget.holding(1):
        waiters = [start(budget, size, served) for size in (500, 1)]
        await settle()
        assert served == []
    await settle()
    assert (served, budget.used) == ([500], 500)
    budget.refund(500)
    await asyncio.wait(waiters)
    assert served == [500, 1]


@pytest.mark.parametrize("already_woken", [False, True])
async def test_a_cancelled_waiter_takes_nothing_and_lets_the_next_one_in(already_woken):
    budget, served = Budget(100), []
    budget.charge(60)
    first, second = (start(budget, size, served) for size in (70, 10))
    await settle()
    if already_woken:
        budget.refund(30)
    before = budget.used
    first.cancel()
    await second
    assert (served, budget.used, budget.contended) == ([10], before + 10, False)


async def test_holding_refunds_only_what_it_took_when_it_is_cancelled():
    budget = Budget(100)

    async def hold():
        async with budget.holding(80):
            await asyncio.Event().wait()

    holder, waiter = asyncio.create_task(hold()), asyncio.create_task(hold())
    await settle()
    for task, used in ((waiter, 80), (holder, 0)):
        task.cancel()
        await settle()
        assert (budget.used, budget.contended) == (used, False)
