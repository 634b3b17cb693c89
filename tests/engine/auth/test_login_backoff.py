"""The login backoff, on a clock that only sleeping moves."""

import asyncio

import pytest

from lakestream.auth import login_backoff
from lakestream.auth.login_backoff import LoginBackoff, TooManyAttempts


class Guesses:
    def __init__(self):
        self.now = 1000.0
        self.backoff = LoginBackoff(lambda: self.now, self.sleep)

    async def sleep(self, seconds):
        await asyncio.sleep(0)
        self.now += seconds

    async def wait_for(self, right=False, address="here", name="shop.checkout"):
        """How long the attempt waited before its password was looked at."""
        started, looked = self.now, []

        async def check():
            looked.append(self.now - started)
            return "access" if right else None

        assert await self.backoff.attempt(address, name, check) == ("access" if right else None)
        return round(looked[0], 3)


async def test_delays_double_up_to_a_ceiling():
    guesses = Guesses()
    waits = [await guesses.wait_for() for _ in range(10)]
    assert waits == [0, 0, 0, 0.1, 0.2, 0.4, 0.8, 1.6, 3, 3]


async def test_hanging_up_before_the_verdict_counts_as_a_failure():
    guesses = Guesses()
    for _ in range(login_backoff.FREE_FAILURES):
        never = asyncio.Event().wait
        attempt = asyncio.create_task(guesses.backoff.attempt("here", "shop.checkout", never))
        await asyncio.sleep(0)
        attempt.cancel()
        await asyncio.wait([attempt])
    assert await guesses.wait_for() == login_backoff.FIRST_DELAY


async def test_a_right_password_waits_as_long_as_a_wrong_one_but_only_once():
    guesses = Guesses()
    for _ in range(9):
        await guesses.wait_for()
    assert [await guesses.wait_for(right=True) for _ in range(2)] == [3, 0]


async def test_other_names_and_addresses_are_not_held_up():
    guesses = Guesses()
    for _ in range(30):
        await guesses.wait_for()
    before = guesses.now
    await guesses.wait_for(right=True, name="shop.other")
    await guesses.wait_for(right=True, address="there")
    assert guesses.now == before


async def test_guessing_in_parallel_is_no_faster():
    guesses = Guesses()
    results = await asyncio.gather(
        *(guesses.wait_for() for _ in range(100)), return_exceptions=True
    )
    assert sum(isinstance(result, TooManyAttempts) for result in results) == 90


async def test_an_address_that_tries_many_names_waits_for_each_refusal():
    guesses = Guesses()
    for number in range(30):
        await guesses.wait_for(name=f"user-{number}")
    before = guesses.now
    await guesses.wait_for(name="one more")
    assert guesses.now - before == pytest.approx(login_backoff.MAX_DELAY)


async def test_failures_are_forgotten():
    guesses = Guesses()
    for _ in range(9):
        await guesses.wait_for()
    guesses.now += login_backoff.FORGET_AFTER + 1
    assert [await guesses.wait_for() for _ in range(3)] == [0, 0, 0]
