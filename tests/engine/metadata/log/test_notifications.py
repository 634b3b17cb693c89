"""Notifications of appends between processes, on PostgreSQL."""

import asyncio
import contextlib

import psycopg
import pytest

from lakestream.api.units import INT64_MAX
from lakestream.metadata.log import notifications
from lakestream.metadata.log.notifications import CHANNEL, Notifications
from lakestream.metadata.store import MetadataStore
from lakestream.runtime.tasks import running
from lakestream.storage.read import tail
from tests.support.logs import append, new_logs
from tests.support.stores import Stores
from tests.support.waiting import DEADLINE, eventually


@pytest.fixture
async def store(postgres_url):
    async with contextlib.aclosing(MetadataStore(postgres_url)) as opened:
        yield opened


@pytest.fixture
def sent(monkeypatch):
    """The payloads of each statement that notified."""
    statements, notify = [], notifications.notify

    def recorded(connection, payloads):
        notify(connection, payloads)
        statements.append(payloads)

    monkeypatch.setattr(notifications, "notify", recorded)
    monkeypatch.setattr(notifications, "_UNHEARD_SECONDS", 0)
    return statements


@contextlib.asynccontextmanager
async def process(store):
    heard = []
    channel = Notifications(store, heard.append, heard.append)
    async with running(channel.listen(), channel.send()):
        listening = f"SELECT FROM pg_stat_activity WHERE pid = %s AND query = 'LISTEN {CHANNEL}'"
        with psycopg.connect(store.url, autocommit=True) as observer:
            idle = f"{listening} AND state = 'idle'"
            await eventually(lambda: observer.execute(idle, [channel._backend]).rowcount)
        yield channel, heard


async def test_a_notification_wakes_a_reader_that_does_not_poll(
    store, embedded_stores, monkeypatch
):
    monkeypatch.setattr(tail, "_POLL_INTERVAL", 600)
    stores = Stores(store.url, embedded_stores.storage)
    async with stores.open() as writing, stores.open() as reading:
        [log_id] = await new_logs(writing)
        with reading.tail.watch([log_id]) as watch:
            await watch.confirm()
            waiting = asyncio.create_task(watch.wait({log_id: 0}, DEADLINE))

            async def woken():
                await append(writing, log_id, b"a")
                return waiting.done()

            await eventually(woken)
            assert waiting.result()


async def test_commits_share_a_notification_in_the_form_that_every_release_reads(store, sent):
    with psycopg.connect(store.url, autocommit=True) as listener:
        listener.execute(f"LISTEN {CHANNEL}")
        async with process(store) as (channel, _):
            for ends in ({1: 10}, {2: 5}, {1: 12}, {1: 11}):
                channel.publish(ends)
            await eventually(lambda: sent)
        [received] = listener.notifies(timeout=DEADLINE, stop_after=1)
    assert (received.channel, received.payload) == ("lakestream_appends", "1:12,2:5")
    assert len(sent) == 1


async def test_any_number_of_ends_reach_others_and_none_comes_back(store, sent):
    ends = {INT64_MAX - number: INT64_MAX for number in range(2000)}
    async with process(store) as (one, heard_by_one), process(store) as (other, heard_by_other):
        one.publish(ends)
        await eventually(lambda: sum(map(len, heard_by_other)) == len(ends))
        other.publish({1: 1})
        assert await eventually(lambda: heard_by_one) == [{1: 1}]
    assert {log: end for each in heard_by_other for log, end in each.items()} == ends
    assert len(sent) == 2


async def test_nothing_is_sent_until_another_process_listens(store, sent):
    async with process(store) as (channel, _):
        channel.publish({1: 1})
        await eventually(lambda: channel._ask_at > 0)
        async with process(store) as (_, heard):
            channel.publish({2: 1})
            assert await eventually(lambda: heard) == [{2: 1}]
    assert sent == [["2:1"]]


async def test_a_session_of_another_user_may_be_listening(postgres, store):
    user = store.url.rpartition("/")[2]
    postgres.execute(f"CREATE ROLE {user} LOGIN PASSWORD '{postgres.password}'")
    url = store.url.replace(f"//{postgres.user}:", f"//{user}:")
    async with contextlib.aclosing(MetadataStore(url)) as unprivileged:
        assert not await unprivileged.read(notifications.others_listen, 0)
        async with process(store):
            assert await unprivileged.read(notifications.others_listen, 0)
