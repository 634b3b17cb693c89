"""The server's half of SCRAM, against kafka-python's client."""

import pytest
from kafka.net.sasl.scram import ScramClient

from lakestream.api.users import Verifier
from lakestream.auth.scram import MAX_MESSAGE_BYTES, MECHANISM, Exchange
from tests.support.mutation import mutate, rounds

VERIFIER = Verifier.of("pencil", "seed")


def challenged(password="pencil"):
    client = ScramClient("shop.checkout", password, MECHANISM)
    exchange = Exchange(client.first_message())
    client.process_server_first_message(exchange.challenge(VERIFIER))
    return client, exchange


def test_each_side_proves_itself_to_the_other():
    client, exchange = challenged()
    client.process_server_final_message(exchange.conclude(VERIFIER, client.final_message()))
    assert exchange.username == "shop.checkout"
    assert (VERIFIER.stored_key, VERIFIER.server_key) == (client.stored_key, client.server_key)


def test_a_wrong_password_proves_nothing():
    client, exchange = challenged("pen")
    assert exchange.conclude(VERIFIER, client.final_message()) is None


def test_a_recorded_login_cannot_be_replayed():
    client = ScramClient("shop.checkout", "pencil", MECHANISM)
    first = client.first_message()
    client.process_server_first_message(Exchange(first).challenge(VERIFIER))
    assert Exchange(first).conclude(VERIFIER, client.final_message()) is None


@pytest.mark.parametrize(
    ("message", "name"),
    [
        (b"n,,n=a=2Cb=3D2C,r=x", "a,b=2C"),
        (b"y,,n=a,r=x", "a"),
        (b"n,a=a,n=a,r=x,tokenauth=false", "a"),
    ],
)
def test_first_messages_that_clients_send(message, name):
    assert Exchange(message).username == name


@pytest.mark.parametrize(
    "message",
    [
        b"",
        b"\0user\0hunter2",
        b"n,a=admin,n=user,r=x",
        b"p=tls-unique,,n=user,r=x",
        b"n,,m=required,n=user,r=x",
        b"n,,n=user,r=" + b"x" * MAX_MESSAGE_BYTES,
    ],
    ids=["empty", "PLAIN", "as another", "channel binding", "extension", "long"],
)
def test_other_first_messages_are_refused_without_being_quoted(message):
    with pytest.raises(ValueError, match=f"^not the first message of {MECHANISM}$"):
        Exchange(message)


def test_no_damaged_proof_is_accepted():
    client, exchange = challenged()
    genuine = client.final_message()
    for rng in rounds(500):
        damaged = bytes(mutate(rng, genuine))
        # The last character before the padding carries bits that base64 ignores.
        if damaged[:-3] != genuine[:-3]:
            assert exchange.conclude(VERIFIER, damaged) is None


def test_a_verifier_is_stable_and_shows_nothing():
    assert Verifier.of(b"pencil", "seed") == VERIFIER != Verifier.of("pencil", "other seed")
    assert (VERIFIER.accepts(b"pencil"), VERIFIER.accepts(b"pencil ")) == (True, False)
    assert repr(VERIFIER) == "Verifier(...)"
