"""A mirror reads a registry that pages, throttles and refuses, as Confluent's does.

The registry is the built-in one, behind a front that adds those habits.
"""

import contextlib
import itertools
import json
import threading
import urllib.error
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.clients import produce
from tests.support.mirrors import avro, framed, register, registry
from tests.support.waiting import until


@contextlib.contextmanager
def front(origin, refusal=lambda path: None, page=None):
    """`refusal` gives the status for a path that is refused. `page` caps a list of subjects."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = refusal(self.path), {}
            try:
                body = body if status else registry(origin.url, self.path)
            except urllib.error.HTTPError as error:
                status = error.code
                error.close()
            if self.path.startswith("/subjects?") and not status:
                body = body[:page]
            self.send_response(status or 200)
            self.send_header("Retry-After", "0")
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield {"registry_url": f"http://127.0.0.1:{server.server_port}"}
        finally:
            server.shutdown()


def test_every_subject_comes_from_a_registry_that_pages_and_throttles(source, origin, target):
    names = [f"shop.Event{n}" for n in range(5)]
    for name in names:
        register(origin.url, name, avro(name))
    source.create("orders")
    requests = itertools.count(1)
    with front(origin, lambda _: 429 if next(requests) % 10 == 0 else None, page=2) as address:
        target.mirror(source.address, source=address, promote=("orders",))
        target.topic("orders", "Promoted")
    assert registry(target.url, "/subjects") == names


def test_a_subject_that_is_refused_stops_only_its_own_topic(source, origin, target):
    for topic in ("closed", "open"):
        schema = avro(topic, "n")
        schema_id = register(origin.url, f"{topic}-value", schema)
        produce(source.address, source.create(topic), [framed(schema_id, schema, n=1)])
    with front(origin, lambda path: 403 if "/closed-value" in path else None) as address:
        target.mirror(source.address, source=address, promote=("*",))
        target.topic("open", "Promoted")
        target.topic("closed", "Failed", "answered 403", lag=1)
        until(lambda: "closed-value" in target.status().schemas_message)
    assert registry(target.url, "/subjects") == ["open-value"]
