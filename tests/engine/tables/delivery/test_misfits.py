"""The counts of rescued values, and the warnings that name a field and its hint."""

import itertools
import re

import msgspec
import pytest
import yaml
from prometheus_client import REGISTRY

from lakestream.api.capabilities import BUILT_IN
from lakestream.api.status import NO_COMPACTOR
from lakestream.metadata import dialect
from lakestream.metadata.cluster.processes import Process
from lakestream.roles.admin import status_reader_of
from lakestream.tables import misfits, sql
from lakestream.tables.misfits import WINDOW_MS, Fault, Misfits, Tally
from tests.support.crashing import LOGGED, Worker

TIME = [{"name": "v", "type": "timestamptz"}]
SECRET = "hunter2"


async def summary(lake):
    (stream,) = (await status_reader_of(lake.engine).overview()).streams
    return stream


async def warnings(lake):
    return {notice.kind: notice.message for notice in (await summary(lake)).notices}


@pytest.mark.parametrize(
    ("columns", "fitting", "other", "hint"),
    [
        ([], {"v": 1}, {"v": SECRET}, "{name: v, type: string}"),
        ([], {"v": 1}, {"v": "12"}, "{name: v, type: long}"),
        ([], {"v": "text"}, {"v": {"k": SECRET}}, "{name: v, type: json}"),
        ([], {"v": [{"n": [1]}]}, {"v": [{"n": [SECRET]}]}, '{name: v.n, type: "list<string>"}'),
        (
            TIME,
            {"v": "2026-01-01T00:00:00Z"},
            {"v": 1767225600000},
            "{name: v, type: timestamptz, unit: ms}",
        ),
        (
            [{"name": "v", "type": "decimal(5,1)"}],
            {"v": 1},
            {"v": 1.125},
            '{name: v, type: "decimal(38,3)"}',
        ),
    ],
)
async def test_a_warning_gives_the_hint_that_mends_it(iceberg, columns, fitting, other, hint):
    await iceberg.declare(columns=columns)
    await iceberg.deliver(*[fitting] * 3)
    assert await warnings(iceberg) == {}
    await iceberg.deliver(other)
    ((kind, message),) = (await warnings(iceberg)).items()
    assert (kind, (await iceberg.status()).rescued) == ("ValuesRescued", 1)
    assert message.startswith("a tenth or more of the recent records of topic orders have values")
    assert re.findall(r"add (.*) to the policy's columns", message) == [hint]
    assert SECRET not in message

    await iceberg.set_policy(columns=[yaml.safe_load(hint)])
    await iceberg.deliver(fitting, other)
    assert await iceberg.column("__rescued") == [None] * 6
    assert (await warnings(iceberg), (await iceberg.status()).rescued) == ({}, 1)


async def test_floored_times_and_empty_containers_do_not_count(iceberg):
    await iceberg.declare(columns=TIME)
    await iceberg.deliver({"v": "2026-01-01T00:00:00.123456789Z"}, {"tags": []})
    assert all(await iceberg.column("__rescued"))
    assert (await warnings(iceberg), (await iceberg.status()).rescued) == ({}, 0)


async def test_bad_records_are_warned_of_by_their_faults_and_exported(iceberg):
    await iceberg.declare(evolution={"rescue": False})
    await iceberg.deliver({"v": 1})
    await iceberg.deliver(*[{"v": SECRET}] * 3, b"{", b'{"a"')
    ((kind, message),) = (await warnings(iceberg)).items()
    assert kind == "BadRecords"
    assert message.startswith("half or more") and "not JSON" in message and SECRET not in message
    assert "(add {name: v, type: string} to the policy's columns)" in message
    await iceberg.deliver()
    labels = {"stream": f"{iceberg.namespace}/orders", "kind": kind, "field": "v"}
    labels["hint"] = "{name: v, type: string}"
    assert REGISTRY.get_sample_value("lakestream_table_misfit_ratio", labels) == 5 / 6


async def test_rescued_values_are_counted_once_through_a_crash_at_each_step(iceberg):
    await iceberg.declare(framework=LOGGED)
    await iceberg.deliver({"v": 1, "w": 1})
    for chance in itertools.count():
        worker = Worker(chance, BUILT_IN["ICEBERG"].atomic)
        with worker.running():
            await iceberg.deliver({"v": "a", "w": "b"})
        await iceberg.deliver({"v": 2})
        assert (await iceberg.status()).rescued == 2 * (chance + 1)
        if not worker.dead:
            break
    (progress,) = (
        await iceberg.engine.metadata.read(sql.progress_of, [iceberg.stream().id])
    ).values()
    (window,) = progress.recent
    assert (window.records, window.rescued.records) == (2 * chance + 3, chance + 1)


def test_the_counts_stay_small_and_a_warning_ends():
    windows = ()
    for n in range(1000):
        bad = Misfits(2, (Fault(f"field{n}", "problem", records=1), Fault("v", "often", records=1)))
        windows = misfits.with_block(windows, Tally(100, bad), now_ms := n * WINDOW_MS // 100)
    assert len(msgspec.json.encode(windows)) < 2000
    (excess,) = misfits.excesses(windows, now_ms)
    assert (excess.share, excess.faults[0]) == (0.02, Fault("v", "often", records=200))
    assert not list(misfits.excesses(windows, now_ms + 2 * WINDOW_MS))
    assert not list(misfits.excesses(misfits.with_block(windows, Tally(30_000), now_ms), now_ms))


def test_a_reason_loses_its_particulars_and_keeps_its_names():
    general, operation = misfits.generalized, "the field 'op' holds the unknown operation"
    assert general("not JSON: line 1 column 7 (char 6)") == "not JSON: line N column N (char N)"
    assert general(f"{operation} '{SECRET}'") == operation
    assert general(named := "field line2: the registry has no schema 17") == named


async def test_a_table_that_is_behind_says_when_no_compactor_runs(iceberg, monkeypatch):
    await iceberg.declare()
    await iceberg.deliver({"v": 1})
    now_ms = dialect.now_ms
    monkeypatch.setattr(dialect, "now_ms", lambda connection: now_ms(connection) + 5000)
    assert (await summary(iceberg)).materialization.state == "RUNNING"
    await iceberg.produce({"v": 2})
    status = (await summary(iceberg)).materialization
    assert (status.state, status.message) == ("DEGRADED", NO_COMPACTOR)
    async with iceberg.engine.processes.join(Process("compactor")):
        status = (await summary(iceberg)).materialization
    assert (status.state, status.message, status.lag_seconds >= 4) == ("RUNNING", "", True)
