"""Which calls share a batch."""

import asyncio

import pytest

from lakestream.runtime.batcher import Batcher
from lakestream.runtime.tasks import running

LONG = 600


@pytest.fixture
async def batcher():
    async def apply(items):
        batcher.batches.append(items)
        return items

    batcher = Batcher(apply, pause=LONG)
    batcher.batches = []
    async with running(batcher.run()):
        yield batcher


async def test_patient_callers_wait_for_one_in_a_hurry_and_do_not_delay_the_next(batcher):
    assert await batcher.submit("first", LONG) == "first"
    patient = []
    for item in "ab":
        patient.append(asyncio.create_task(batcher.submit(item, LONG)))
        await asyncio.sleep(0.01)
    await batcher.submit("hurried")
    await batcher.submit("next")
    assert await asyncio.gather(*patient) == ["a", "b"]
    assert batcher.batches == [["first"], ["a", "b", "hurried"], ["next"]]


async def test_the_least_patience_starts_the_batch(batcher):
    await batcher.submit("first")
    await asyncio.gather(batcher.submit("a", LONG), batcher.submit("b", 0.01))
    assert batcher.batches == [["first"], ["a", "b"]]


async def test_a_full_batch_does_not_wait(batcher):
    await batcher.submit("first")
    await asyncio.gather(*(batcher.submit(number, LONG) for number in range(2000)))
    assert list(map(len, batcher.batches)) == [1, 1000, 1000]
