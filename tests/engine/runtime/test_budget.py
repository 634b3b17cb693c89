import asyncio
import random

from lakestream.runtime.budget import Budget, Reservation


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


async def take(hold, size):
    await hold.wait()
    hold.charge(size)


async def spent_budget():
    budget = Budget(100)
    holds = [Reservation(budget), Reservation(budget)]
    for hold in holds:
        await take(hold, 100)
    return budget, holds


async def test_only_one_hold_may_overdraw():
    budget, (_, overdrawn) = await spent_budget()
    waiter = asyncio.create_task(take(Reservation(budget), 1))
    await take(overdrawn, 50)
    await settle()
    assert (budget.used, budget.contended, waiter.done()) == (250, True, False)
    overdrawn.release()
    await waiter
    assert (budget.used, budget.contended) == (101, False)


async def test_waiters_are_served_in_order_and_one_that_left_is_skipped():
    budget, holds = await spent_budget()
    served = []

    async def wait(name):
        await take(Reservation(budget), 1)
        served.append(name)

    waiters = [asyncio.create_task(wait(name)) for name in "abc"]
    await settle()
    for hold in holds:
        hold.release()
    waiters[0].cancel()
    await wait("late")
    assert served == ["b", "c", "late"]


async def test_a_request_that_has_begun_goes_before_new_ones():
    budget, served = Budget(100), []
    begun, others = Reservation(budget), [Reservation(budget), Reservation(budget)]
    for hold, size in zip([begun, *others], (1, 100, 100), strict=True):
        await take(hold, size)

    async def wait(name, hold):
        await take(hold, 1)
        served.append(name)

    waiters = [
        asyncio.create_task(wait(*each))
        for each in [("new", Reservation(budget)), ("begun", begun)]
    ]
    await settle()
    for hold in others:
        hold.release()
    await asyncio.wait(waiters)
    assert served == ["begun", "new"]


async def test_half_read_requests_never_deadlock_or_pass_the_bound():
    budget, rng, peak = Budget(1000), random.Random(1), 0

    async def request(pieces):
        nonlocal peak
        hold = Reservation(budget)
        for _ in range(pieces):
            await take(hold, 100)
            peak = max(peak, budget.used)
            await asyncio.sleep(0)
        hold.release()

    await asyncio.gather(*(request(rng.randint(1, 8)) for _ in range(300)))
    assert budget.used == 0
    assert 1000 < peak <= 1000 + 100 + 800
