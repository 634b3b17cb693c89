"""The pauses of retry loops."""

import asyncio
import time
from unittest.mock import AsyncMock

import pytest

from lakestream.runtime import backoff
from lakestream.runtime.backoff import Backoff


def test_pauses_grow_by_the_factor_up_to_the_cap():
    pauses = Backoff(0.5, factor=3, cap=10, jitter=0)
    assert [pauses.delay(failures) for failures in range(1, 6)] == [0.5, 1.5, 4.5, 10, 10]


def test_a_long_outage_does_not_overflow_the_pause():
    assert Backoff(0.1, factor=10, cap=30, jitter=0).delay(10**9) == 30


def test_jitter_only_shortens_a_pause_even_at_the_cap():
    pauses = {Backoff(1, cap=4, jitter=0.25).delay(10) for _ in range(200)}
    assert len(pauses) > 1
    assert all(3 <= pause <= 4 for pause in pauses)


@pytest.mark.parametrize(("time_left", "slept"), [(1000, [40]), (39, []), (-1, [])])
async def test_it_sleeps_only_if_the_pause_ends_before_the_deadline(monkeypatch, time_left, slept):
    monkeypatch.setattr(backoff, "asyncio", fake := AsyncMock())
    assert await Backoff(10, jitter=0).sleep(3, time.monotonic() + time_left) == bool(slept)
    assert [call.args[0] for call in fake.sleep.await_args_list] == slept


async def test_no_time_is_left_if_the_process_was_frozen_during_the_pause():
    asyncio.get_running_loop().call_soon(time.sleep, 0.2)
    assert not await Backoff(0.01).sleep(deadline=time.monotonic() + 0.1)
