"""Damaged HTTP requests for a live broker."""

import contextlib
import logging
import re
import select
import socket

from lakestream.web import server
from tests.support.brokers import ADMIN_TOKEN, ThreadBroker
from tests.support.mutation import mutate, rounds
from tests.support.waiting import DEADLINE

SCHEMA = '{"schema": "\\"int\\"", "references": []}'
CHUNKED = f"{len(SCHEMA):x}\r\n{SCHEMA}\r\n0\r\n\r\n"
FORM = "grant_type=client_credentials&client_id=a&client_secret=b"
EDGES = [b"\r\n", b"\r\n\r\n", b"%00", b"%ff", b"%2f", b"\xed\xa0\x80", b"9" * 30, b"-1", b"{"]


def request(line, body="", header=None):
    header = header or f"Content-Length: {len(body)}"
    return f"{line} HTTP/1.1\r\nHost: x\r\n{header}\r\n\r\n{body}".encode()


REQUESTS = [
    request("POST /registry/subjects/s/versions", SCHEMA),
    request("POST /registry/subjects/s", CHUNKED, "Transfer-Encoding: chunked"),
    request("PUT /registry/config/s", '{"compatibility": "FULL"}'),
    request("GET /registry/subjects?offset=1&limit=2&subjectPrefix=s"),
    request("GET /registry/schemas/ids/1/versions"),
    request("GET /registry/subjects/s/versions/1/referencedby"),
    request("GET /iceberg/v1/namespaces/shop/tables/orders"),
    request("GET /iceberg/v1/namespaces?parent=shop", header="Connection: Upgrade\r\nUpgrade: h2c"),
    request("POST /iceberg/v1/oauth/tokens", FORM),
    request("GET /v1/state?since=1", header=f"Authorization: Bearer {ADMIN_TOKEN}"),
]
# Ends whatever the damage has left open.
FILLER = b"\0" * 2**16


def test_a_broker_answers_or_hangs_up_and_never_fails(embedded_stores, caplog, monkeypatch):
    monkeypatch.setattr(server, "BODY_SECONDS", 0.01)
    statuses = set()
    with ThreadBroker(embedded_stores) as broker:
        for rng in rounds(200):
            with (
                socket.create_connection(("127.0.0.1", broker.ports.http), DEADLINE) as peer,
                contextlib.suppress(ConnectionError),
            ):
                peer.sendall(mutate(rng, rng.choice(REQUESTS), EDGES))
                # A request that is whole is answered in this time, as a rule; others never are.
                if not select.select([peer], [], [], 0.02)[0]:
                    peer.sendall(FILLER)
                statuses.update(re.findall(rb"^HTTP/\S+ (\d+)", peer.recv(4096)))
    assert {b"200", b"400", b"404"} <= statuses
    assert not [status for status in statuses if status.startswith(b"5")]
    assert [r for r in caplog.records if r.levelno >= logging.ERROR] == []
