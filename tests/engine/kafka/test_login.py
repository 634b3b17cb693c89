"""SASL on the Kafka port, request by request."""

import base64

import pytest
from kafka.net.sasl.scram import ScramClient

from lakestream.auth import authenticator, login_backoff
from lakestream.kafka.wire.errors import Code
from tests.support.brokers import running_cluster
from tests.support.security import MECHANISM, log_in, password_of, try_login, user
from tests.support.stores import Stores
from tests.support.waiting import DEADLINE, until
from tests.support.wire import Wire, framed


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    stores = Stores.embedded(tmp_path_factory.mktemp("stores"))
    with running_cluster(stores, count=2, authentication=True) as cluster:
        yield cluster


@pytest.fixture
def connect(cluster):
    wires = []

    def connect(broker=0):
        wires.append(Wire(cluster.brokers[broker].address))
        return wires[-1]

    yield connect
    for wire in wires:
        wire.socket.close()


@pytest.fixture
def name(cluster, request):
    name = f"shop.{request.node.name}"
    cluster.edit(lambda draft: draft.put_user(user(name)))
    return name


def test_handshake_version_0_exchanges_bare_tokens(connect, name):
    def prove(password):
        wire, client = connect(), ScramClient(name, password, MECHANISM)
        assert wire.call("SaslHandshake", 0, mechanism=MECHANISM).error_code == 0
        wire.socket.sendall(framed(client.first_message()))
        client.process_server_first_message(wire.read_frame())
        wire.socket.sendall(framed(client.final_message()))
        return wire, client

    wire, client = prove(password_of(name))
    client.process_server_final_message(wire.read_frame())
    assert wire.call("Metadata", 12, topics=[]).brokers
    assert prove("guess")[0].is_closed_by_broker()


def test_an_unknown_user_and_a_wrong_password_look_alike_on_every_broker(connect, name):
    def seen(username, broker):
        wire = connect(broker)
        challenge, verdict = try_login(wire, username, "guess")
        assert wire.is_closed_by_broker()
        fields = dict(field.split(b"=", 1) for field in challenge.auth_bytes.split(b","))
        shape = len(challenge.auth_bytes), fields[b"i"], len(base64.b64decode(fields[b"s"]))
        return fields[b"s"], shape, verdict

    real, unknown, other = (seen(each, 0) for each in (name, "shop.nobody", "shop.other"))
    assert real[1:] == unknown[1:]
    assert real[2].error_code == Code.SASL_AUTHENTICATION_FAILED
    assert seen("shop.nobody", 1) == unknown != other


def test_steps_out_of_order_end_the_connection(connect, name):
    def refused(wire, api, **fields):
        reply = wire.call(api, 1, **fields)
        assert wire.is_closed_by_broker()
        return reply

    plain = refused(connect(), "SaslHandshake", mechanism="PLAIN")
    assert (plain.error_code, plain.mechanisms) == (Code.UNSUPPORTED_SASL_MECHANISM, [MECHANISM])
    early = refused(connect(), "SaslAuthenticate", auth_bytes=b"n,,n=a,r=b")
    again = refused(log_in(connect(), name), "SaslHandshake", mechanism=MECHANISM)
    assert early.error_code == again.error_code == Code.ILLEGAL_SASL_STATE
    half = connect()
    half.call("SaslHandshake", 1, mechanism=MECHANISM)
    half.call("SaslAuthenticate", 1, auth_bytes=f"n,,n={name},r=b".encode())
    half.send("Metadata", 12, topics=None)
    assert half.is_closed_by_broker()


@pytest.mark.parametrize("change", ["rotate", "delete"])
def test_rotation_and_deletion_close_open_connections_on_every_broker(
    cluster, connect, name, change
):
    def logged_in(broker, password=None):
        return until(lambda: log_in(connect(broker), name, password))

    idle, waiting = logged_in(0), logged_in(1)
    # A group that waits for a second member keeps this request parked.
    join = {"group_id": name, "session_timeout_ms": 600_000, "rebalance_timeout_ms": 600_000}
    join |= {"protocol_type": "x", "protocols": [{"name": "y"}]}
    assert waiting.call("JoinGroup", 5, **join).error_code == Code.MEMBER_ID_REQUIRED
    waiting.send("JoinGroup", 3, **join)
    if change == "rotate":
        cluster.edit(lambda draft: draft.put_user(user(name, password="new")))
    else:
        cluster.edit(lambda draft: draft.remove_user(name))
    assert idle.is_closed_by_broker()
    assert waiting.is_closed_by_broker()
    assert try_login(connect(), name)[1].error_code == Code.SASL_AUTHENTICATION_FAILED
    if change == "rotate":
        assert logged_in(1, "new").call("Metadata", 12, topics=[]).brokers


def test_a_new_user_logs_in_on_another_broker_at_once(cluster, connect, monkeypatch):
    monkeypatch.setattr(authenticator, "_CATCH_UP_SECONDS", DEADLINE)
    cluster.brokers[0].edit(lambda draft: draft.put_user(user("shop.new")))
    assert try_login(connect(1), "shop.new")[1].error_code == 0


def test_changed_rules_apply_to_an_open_connection(cluster, connect, name):
    wire = until(lambda: log_in(connect(1), name))
    wire.create_topic("ruled")
    cluster.edit(lambda draft: draft.put_user(user(name, rules=())))
    until(lambda: wire.list_offset("ruled", -1).error_code == Code.TOPIC_AUTHORIZATION_FAILED)


def test_after_repeated_failures_even_the_right_password_waits(connect, name, monkeypatch):
    for constant in ("FIRST_DELAY", "MAX_DELAY"):
        monkeypatch.setattr(login_backoff, constant, 3600)
    monkeypatch.setattr(login_backoff, "FREE_FAILURES_OF_ADDRESS", 10**6)
    for _ in range(login_backoff.FREE_FAILURES):
        assert try_login(connect(), name, "guess")[1].error_code == Code.SASL_AUTHENTICATION_FAILED
    with pytest.raises(ConnectionError):
        try_login(connect(), name)


def test_a_login_is_refused_where_authentication_is_off(embedded_stores):
    with running_cluster(embedded_stores, count=1) as cluster, Wire(cluster.bootstrap) as wire:
        reply = wire.call("SaslHandshake", 1, mechanism=MECHANISM)
        assert (reply.error_code, reply.mechanisms) == (Code.ILLEGAL_SASL_STATE, [])
