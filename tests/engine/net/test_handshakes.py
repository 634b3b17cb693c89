import asyncio

import pytest

from lakestream.net import handshakes


@pytest.fixture
def slots(monkeypatch):
    monkeypatch.setattr(handshakes, "MAX_HANDSHAKES", 1)
    return handshakes.Handshakes()


async def test_the_oldest_goes_first_and_one_that_left_loses_no_slot(slots):
    served = []

    async def shake(name):
        async with slots.slot():
            served.append(name)

    async with slots.slot():
        waiters = {name: asyncio.create_task(shake(name)) for name in "abcde"}
        await asyncio.sleep(0)
        waiters["a"].cancel()  # Before its slot is granted.
    waiters["b"].cancel()  # Just after.
    await asyncio.wait(waiters.values())
    await shake("late")
    assert served == ["c", "d", "e", "late"]


async def test_a_slow_handshake_is_ended_only_when_another_waits(slots, monkeypatch):
    monkeypatch.setattr(handshakes, "PATIENCE_SECONDS", 0)

    async def stall():
        async with slots.slot():
            await asyncio.Event().wait()

    stalled = asyncio.create_task(stall())
    for _ in range(20):
        await asyncio.sleep(0)
    assert not stalled.done()
    async with slots.slot():
        with pytest.raises(TimeoutError):
            await stalled


async def test_after_a_stall_the_newest_goes_first(slots, monkeypatch):
    monkeypatch.setattr(handshakes, "PATIENCE_SECONDS", 0)
    served = []

    async def shake(name):
        async with slots.slot():
            served.append(name)
            if name == "stalled":
                await asyncio.Event().wait()

    await asyncio.gather(*map(shake, ["stalled", "a", "b", "c"]), return_exceptions=True)
    assert served == ["stalled", "c", "b", "a"]
