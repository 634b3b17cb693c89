import asyncio
import random
import sys

import psutil
import pytest

from lakestream.kafka import pressure
from lakestream.kafka.budget import Budget, Hold
from lakestream.storage.background import running


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


async def take(hold, size):
    await hold.room()
    hold.charge(size)


async def spent_budget():
    budget = Budget("test", 100)
    holds = [Hold(budget), Hold(budget)]
    for hold in holds:
        await take(hold, 100)
    return budget, holds


async def test_only_one_hold_may_overdraw():
    budget, (_, overdrawn) = await spent_budget()
    waiter = asyncio.create_task(take(Hold(budget), 1))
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
        await take(Hold(budget), 1)
        served.append(name)

    waiters = [asyncio.create_task(wait(name)) for name in "abc"]
    await settle()
    for hold in holds:
        hold.release()
    waiters[0].cancel()
    await wait("late")
    assert served == ["b", "c", "late"]


async def test_half_read_requests_never_deadlock_or_pass_the_bound():
    budget, rng, peak = Budget("test", 1000), random.Random(1), 0

    async def request(pieces):
        nonlocal peak
        hold = Hold(budget)
        for _ in range(pieces):
            await take(hold, 100)
            peak = max(peak, budget.used)
            await asyncio.sleep(0)
        hold.release()

    await asyncio.gather(*(request(rng.randint(1, 8)) for _ in range(300)))
    assert budget.used == 0
    assert 1000 < peak <= 1000 + 100 + 800


async def test_budgets_are_tight_while_the_process_is_large_and_then_wake_their_waiters(
    monkeypatch,
):
    resident, budget = 101, Budget("test", 600)
    monkeypatch.setattr(pressure, "resident_bytes", lambda: resident)
    async with running(pressure.Pressure(100, [budget]).watch()):
        await settle()
        assert budget.limit == 100
        for _ in range(2):
            await take(Hold(budget), 100)
        waiter = asyncio.create_task(take(Hold(budget), 1))
        await settle()
        assert not waiter.done()
        resident = 100
        await waiter
        assert budget.limit == 600


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_size_of_the_process_is_in_bytes():
    assert pressure.resident_bytes() == pytest.approx(psutil.Process().memory_info().rss, rel=0.5)
