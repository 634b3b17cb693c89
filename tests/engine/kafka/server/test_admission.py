"""Bad frames, time limits and back-pressure. Memory is read from the broker's own budgets."""

import asyncio
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from lakestream.api.units import KIB, MIB
from lakestream.kafka.handlers import apis
from lakestream.kafka.handlers.catalog_edits import MAX_CHANGES
from lakestream.kafka.limits import Limits
from lakestream.kafka.server import pressure
from lakestream.kafka.wire import codec
from lakestream.kafka.wire.errors import Code
from lakestream.net.channel import Channel
from tests.support.batches import client_batch, client_records
from tests.support.brokers import buffered_bytes, dropped
from tests.support.security import log_in, user
from tests.support.waiting import until
from tests.support.wire import Wire, fetch_fields, framed, produce_fields, request_frame

METADATA = request_frame("Metadata", 1, {"topics": [{"name": "t"}]})
BAD_FRAMES = {
    "negative length": struct.pack(">ih", -1, 3),
    "empty": struct.pack(">ih", 0, 3),
    "half a header": framed(b"\x00\x03\x00"),
    "huge length": struct.pack(">ih", 2**31 - 1, 0),
    "over the Produce limit": struct.pack(">ih", Limits.produce_request_bytes + 1, 0),
    "over the other limit": struct.pack(">ih", Limits.other_request_bytes + 1, 3),
    "unknown API": framed(struct.pack(">hhih", 9999, 0, 1, -1)),
    "unknown version": framed(struct.pack(">hhih", 3, 99, 1, -1)),
    "client id cut short": framed(struct.pack(">hhih", 3, 1, 1, 50)),
    "body cut short": framed(METADATA[4:-1]),
    "huge array": framed(struct.pack(">hhihi", 3, 1, 1, -1, 2**31 - 1)),
    "HTTP": b"GET / HTTP/1.1\r\n\r\n",
    "TLS": b"\x16\x03\x01\x02\x00\x01\x00\x01",
}


def batch(size):
    return client_batch([(1, None, bytes(size), ())])


@pytest.mark.parametrize("name", BAD_FRAMES)
def test_a_bad_frame_closes_its_connection_alone(cluster, a, name):
    errors = dropped("error")
    with Wire(cluster.brokers[0].address) as bad:
        bad.socket.sendall(BAD_FRAMES[name])
        assert bad.is_closed_by_broker()
    assert a.call("ApiVersions", 0).error_code == Code.NONE
    assert dropped("error") == errors


def test_a_frame_may_arrive_a_byte_at_a_time(a):
    for byte in METADATA * 2:
        a.socket.sendall(bytes([byte]))
    assert a.read_frame() == a.read_frame()


def test_a_newer_api_versions_is_answered_in_version_zero(a):
    a.socket.sendall(framed(struct.pack(">hhih", 18, 127, 42, -1) + b"from the future"))
    frame = a.read_frame()
    reply, _ = codec.decode("ApiVersionsResponse", 0, memoryview(frame), 4)
    assert (int.from_bytes(frame[:4]), reply.error_code) == (42, Code.UNSUPPORTED_VERSION)
    ours = {each.api_key: each.max_version for each in reply.api_keys}[18]
    assert len(a.call("ApiVersions", ours).api_keys) == len(apis.APIS)


def test_memory_follows_the_bytes_received_not_the_length_claimed(start):
    connect = start()
    wires = [connect() for _ in range(20)]
    for wire in wires:
        wire.socket.sendall(struct.pack(">ih", Limits.produce_request_bytes, 0) + bytes(998))
    until(lambda: buffered_bytes("produce") >= 20 * 1000)
    assert buffered_bytes("produce") < 20 * 2000
    for wire in wires:
        wire.socket.close()
    until(lambda: buffered_bytes("produce") == 0)


def test_the_largest_batch_goes_through_budgets_smaller_than_itself(start):
    wire = start(produce_memory=MIB, fetch_memory=MIB)()
    wire.create_topic("t", config={"max.message.bytes": 16 * MIB})
    assert wire.produce("t", batch(16 * MIB - 100)).base_offset == 0
    assert len(client_records(wire.fetch("t", 0).records)[0][3]) == 16 * MIB - 100


def test_a_flood_onto_a_stuck_store_waits_within_the_budget_and_loses_nothing(start):
    connect = start({"options": {"append_timeout": 600}}, produce_memory=MIB, stall_seconds=600)
    bystander = connect()
    bystander.create_topic("t")
    objects, unstuck = connect.broker.engine.objects, threading.Event()
    put = objects.put

    async def stuck_put(*arguments, **options):
        while not unstuck.is_set():
            await asyncio.sleep(0.01)
        return await put(*arguments, **options)

    def flood(wire):
        for _ in range(10):
            wire.send("Produce", 9, **produce_fields("t", batch(200 * KIB)))
        return [wire.receive().responses[0].partition_responses[0].base_offset for _ in range(10)]

    objects.put = stuck_put
    with ThreadPoolExecutor(12) as pool:
        try:
            floods = pool.map(flood, [connect() for _ in range(12)])
            until(lambda: buffered_bytes("produce") >= MIB)
            for _ in range(100):
                assert bystander.fetch("t", 0).high_watermark == 0
                assert buffered_bytes("produce") < MIB + 2 * 210 * KIB + 12 * 4 * KIB
        finally:
            unstuck.set()
        offsets = list(floods)
    assert all(each == sorted(each) for each in offsets)
    assert sorted(offset for each in offsets for offset in each) == list(range(120))
    until(lambda: buffered_bytes("produce") == 0)


@pytest.mark.parametrize(("memory", "count"), [(512 * MIB, 1), (1024 * MIB, 0), (None, 0)])
def test_under_a_memory_limit_few_producers_keep_a_growing_socket_queue(
    start, monkeypatch, memory, count
):
    monkeypatch.setattr(pressure, "resident_bytes", lambda: 0)  # The tests share this process.
    capped, cap = [], Channel.cap_receive_buffer
    monkeypatch.setattr(Channel, "cap_receive_buffer", lambda self: capped.append(cap(self)))
    connect = start(large_buffer_connections=1, process_memory=memory)
    first, second, small = connect(), connect(), connect()
    first.create_topic("t")
    for wire, size in [(small, 10), (first, 100 * KIB), (second, 100 * KIB)] * 2:
        assert wire.produce("t", batch(size)).error_code == Code.NONE
    assert len(capped) == count


def test_readers_that_stop_reading_are_closed_when_others_need_their_memory(start):
    connect = start(fetch_memory=4 * MIB, stall_seconds=2)
    wire = connect()
    wire.create_topic("t")
    assert wire.produce("t", batch(1000 * KIB)).base_offset == 0
    before = dropped("stalled")
    for _ in range(8):
        sleeper = connect()
        sleeper.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        sleeper.socket.sendall(request_frame("Fetch", 12, fetch_fields("t", {0: 0})) * 40)

    def some_were_closed():
        assert wire.call("Metadata", 1, topics=None).topics
        if buffered_bytes("answer") > 11 * MIB:
            pytest.fail("the budget was overdrawn by more than two answers")
        return dropped("stalled") > before

    until(some_were_closed)
    until(lambda: client_records(connect().fetch("t", 0).records), ignoring=ConnectionError)


def test_a_half_sent_request_is_closed_when_others_need_its_memory(start):
    connect = start(produce_memory=64 * KIB, stall_seconds=0.1)
    wire, dawdler = connect(), connect()
    wire.create_topic("t")
    dawdler.socket.sendall(struct.pack(">ih", 8 * MIB, 0) + bytes(2 * MIB))
    until(lambda: buffered_bytes("produce") >= 2 * MIB)
    assert wire.produce("t", batch(10)).base_offset == 0
    assert dawdler.is_closed_by_broker()


def test_at_the_connection_limit_a_silent_peer_makes_room_and_a_client_does_not(start):
    connect = start(connections=2)
    first, silent = connect(), connect()
    first.call("ApiVersions", 0)
    second = connect()
    second.call("ApiVersions", 0)
    assert silent.is_closed_by_broker()

    def refused():
        with Wire(connect.broker.address) as extra:
            extra.socket.sendall(METADATA)
            return extra.is_closed_by_broker()

    assert refused()
    assert first.call("ApiVersions", 0).error_code == second.call("ApiVersions", 0).error_code == 0
    second.socket.close()
    until(lambda: not refused())


def test_peers_that_do_not_log_in_are_few_and_get_few_answers(start):
    connect = start(
        {"authentication": True},
        prelogin_connections=2,
        prelogin_seconds=0,
        login_requests=3,
        login_seconds=600,
    )
    connect.broker.edit(lambda draft: draft.put_user(user("shop.app")))
    client = log_in(connect(), "shop.app")
    assert client.call("Metadata", 1, topics=[]).brokers
    oldest, _, newest = connect(), connect(), connect()
    assert oldest.is_closed_by_broker()
    for _ in range(3):
        assert newest.call("ApiVersions", 0).error_code == Code.NONE
    newest.send("ApiVersions", 0)
    assert newest.is_closed_by_broker()
    assert client.call("Metadata", 1, topics=[]).brokers


def test_a_crowd_of_clients_waits_to_be_accepted_instead_of_pushing_itself_out(start):
    connect = start(prelogin_connections=2, prelogin_seconds=600)
    crowd = [connect() for _ in range(8)]
    assert [wire.call("ApiVersions", 0).error_code for wire in crowd] == [Code.NONE] * 8


def test_a_broker_that_is_short_of_memory_closes_the_idlest_and_serves_the_rest(start, monkeypatch):
    connect = start(kept_connections=2, process_memory=2**50)
    oldest, idlest, newest = connect(), connect(), connect()
    for wire in (idlest, oldest, newest):
        wire.call("ApiVersions", 0)
    monkeypatch.setattr(pressure, "resident_bytes", lambda: 2**60)
    assert idlest.is_closed_by_broker()
    oldest.create_topic("t")
    assert oldest.produce("t", batch(1000 * KIB)).base_offset == 0
    assert len(client_records(newest.fetch("t", 0).records)) == 1


def test_a_broker_with_no_memory_limit_of_its_own_gives_up_nothing(start, monkeypatch):
    monkeypatch.setattr(pressure, "watch_memory", watch := mock.AsyncMock())
    assert start()().call("ApiVersions", 0).error_code == Code.NONE
    watch.assert_not_called()


def test_an_idle_connection_is_closed_and_a_waiting_one_is_not(start):
    connect = start(idle_seconds=1)
    connect.broker.edit(lambda draft: draft.create_topic("default", "t"))
    idle = connect()
    # Tried again only if this process was too slow to send the request at all.
    waited = until(lambda: connect().fetch("t", 0, max_wait_ms=3500), ignoring=ConnectionError)
    assert waited.error_code == Code.NONE
    assert idle.is_closed_by_broker()


def test_before_login_time_size_and_apis_are_limited(start):
    connect = start({"authentication": True}, login_seconds=1)
    assert connect().is_closed_by_broker()
    connect = start({"authentication": True}, login_seconds=600)
    for frame in (METADATA, struct.pack(">ih", Limits.login_request_bytes + 1, 18)):
        wire = connect()
        assert wire.call("ApiVersions", 3).error_code == Code.NONE
        wire.socket.sendall(frame)
        assert wire.is_closed_by_broker()


def test_a_partition_that_is_named_twice_is_read_once(a, topic):
    a.produce(topic, batch(10))
    fields = fetch_fields(topic, {0: 0})
    fields["topics"] *= 2
    first, again = (each.partitions[0] for each in a.call("Fetch", 12, **fields).responses)
    assert (len(client_records(first.records)), again.error_code) == (1, Code.INVALID_REQUEST)


def test_a_request_with_too_many_changes_makes_none(a):
    names = [f"many-{number}" for number in range(MAX_CHANGES + 1)]
    topics = [{"name": name, "num_partitions": 1, "replication_factor": 1} for name in names]
    outcomes = a.call("CreateTopics", 7, topics=topics).topics
    assert {each.error_message for each in outcomes} == {"a request makes at most 10000 changes"}
    assert a.fetch(names[0], 0).error_code == Code.UNKNOWN_TOPIC_OR_PARTITION


def test_a_parked_request_that_is_large_gives_way_to_others(start):
    connect = start(request_memory=64 * KIB, stall_seconds=1, fetch_wait_seconds=600)
    connect.broker.edit(lambda draft: draft.create_topic("default", "t", 500))
    fields = fetch_fields("t", dict.fromkeys(range(500), 0), max_wait_ms=600_000)
    for count in (1, 2):
        connect().send("Fetch", 12, **fields)
        until(lambda count=count: buffered_bytes("request") > count * 128 * KIB)
    assert connect().call("Metadata", 1, topics=[{"name": "t"}] * 500).topics


def test_large_requests_hold_up_no_small_one_and_go_with_their_client(start):
    connect = start(request_memory=64 * KIB, stall_seconds=600, fetch_wait_seconds=600)
    connect.broker.edit(lambda draft: draft.create_topic("default", "t", 500))
    fields = fetch_fields("t", dict.fromkeys(range(500), 0), max_wait_ms=600_000)
    parked = [connect(), connect()]
    for count, wire in enumerate(parked, 1):
        wire.socket.sendall(request_frame("Fetch", 12, fields) * 2)
        until(lambda count=count: buffered_bytes("request") > count * 128 * KIB)
    assert connect().call("ApiVersions", 0).error_code == Code.NONE
    for wire in parked:
        wire.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        wire.socket.close()
    until(lambda: buffered_bytes("request") == 0)
