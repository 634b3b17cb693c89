"""What gives way as the process nears its memory limit."""

import asyncio
import sys

import psutil
import pytest

from lakestream.api.units import GIB, MIB
from lakestream.kafka.server import pressure
from lakestream.runtime.budget import Budget, Reservation
from lakestream.runtime.tasks import running
from tests.support.waiting import eventually


async def test_throughput_gives_way_before_connections_and_comes_back(monkeypatch):
    free, budget, shed = pressure.SHED_AT_FREE, Budget(600), asyncio.Event()
    monkeypatch.setattr(pressure, "resident_bytes", lambda: GIB - free)
    uncached = asyncio.Event()
    async with running(pressure.watch_memory(GIB, [budget], uncached.set, shed.set)):
        await eventually(lambda: budget.limit == 100)
        for hold in (Reservation(budget), Reservation(budget)):
            await hold.wait()
            hold.charge(100)
        waiter = asyncio.create_task(Reservation(budget).wait())
        await asyncio.sleep(0)
        assert (uncached.is_set(), waiter.done(), shed.is_set()) == (True, False, False)
        free -= 1
        await shed.wait()
        free = pressure.TIGHTEN_AT_FREE
        await waiter
        assert budget.limit == 600


async def test_a_small_limit_has_smaller_margins_and_says_when_it_slows(monkeypatch, caplog):
    budget, sizes, limits = Budget(600), [150 * MIB, 150 * MIB, 165 * MIB], []

    def resident():
        limits.append(budget.limit)
        return sizes.pop(0) if len(sizes) > 1 else sizes[0]

    monkeypatch.setattr(pressure, "resident_bytes", resident)
    monkeypatch.setattr(
        pressure, "warn_rate_limited", lambda logger, _, *args: logger.warning(*args)
    )
    async with running(pressure.watch_memory(256 * MIB, [budget], lambda: None, pytest.fail)):
        await eventually(lambda: budget.limit == 100)
    assert limits[:3] == [600, 600, 600]
    assert "near the memory limit of 256 MiB" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_size_of_the_process_is_in_bytes():
    assert pressure.resident_bytes() == pytest.approx(psutil.Process().memory_info().rss, rel=0.5)


@pytest.mark.parametrize(
    ("file", "text", "limit"),
    [
        ("memory.max", "2147483648\n", 2 * GIB),
        ("memory.max", "max\n", None),
        ("memory/memory.limit_in_bytes", "2147483648\n", 2 * GIB),
        ("memory/memory.limit_in_bytes", "9223372036854771712\n", None),
        ("other", "1", None),
    ],
)
def test_the_containers_limit_is_read_from_either_kind_of_cgroup(tmp_path, file, text, limit):
    (tmp_path / "memory").mkdir()
    (tmp_path / file).write_text(text)
    assert pressure.container_limit(tmp_path) == limit
