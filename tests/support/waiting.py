"""Waiting for conditions, so that no test sleeps for a guessed time."""

import asyncio
import inspect
import random
import socket
import time
from pathlib import Path

DEADLINE = 60


def _pauses(timeout, shortest=0.01):
    deadline, pause = time.monotonic() + timeout, shortest
    while time.monotonic() < deadline:
        yield pause
        pause = min(pause * 1.5, max(shortest, 0.25))


def _timed_out(check, what, timeout, last):
    name = what or getattr(check, "__name__", check)
    return AssertionError(f"still waiting for {name} after {timeout} s; last: {last!r}")


def until(check, *, timeout=DEADLINE, what=None, ignoring=(AssertionError,), pause=0.01):
    """Calls `check` until it returns something true, and returns that.

    An exception in `ignoring` counts as "not yet", so a check may assert and end in `return True`.
    """
    last = None
    for seconds in _pauses(timeout, pause):
        try:
            if last := check():
                return last
        except ignoring as error:
            last = error
        time.sleep(seconds)
    raise _timed_out(check, what, timeout, last) from (
        last if isinstance(last, Exception) else None
    )


async def eventually(check, *, timeout=DEADLINE, what=None, ignoring=(AssertionError,)):
    """`until` for async tests; `check` may return an awaitable."""
    last = None
    for pause in _pauses(timeout):
        try:
            last = check()
            if inspect.isawaitable(last):
                last = await last
            if last:
                return last
        except ignoring as error:
            last = error
        await asyncio.sleep(pause)
    raise _timed_out(check, what, timeout, last) from (
        last if isinstance(last, Exception) else None
    )


_reservations = []


def free_port():
    """A loopback port that stays this process's, even while its server is down.

    It lies below the range that the kernel hands to outgoing connections and to port 0. A UDP
    socket on the same number tells other test processes that it is taken.
    """
    ephemeral = Path("/proc/sys/net/ipv4/ip_local_port_range")
    top = int(ephemeral.read_text().split()[0]) if ephemeral.exists() else 32768
    choose = random.SystemRandom()
    for _ in range(1000):
        address = ("127.0.0.1", choose.randrange(12000, max(top, 20000)))
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind(address)
            with socket.socket() as probe:
                probe.bind(address)
        except OSError:
            reservation.close()
            continue
        _reservations.append(reservation)
        return address[1]
    raise OSError("no free port on the loopback interface")
