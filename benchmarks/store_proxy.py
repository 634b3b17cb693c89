"""Makes a local object store as slow to answer as a real one, and counts its requests. Linux only.

    python benchmarks/store_proxy.py PORT STORE_PORT DELAY

It shares the cores with what is measured, so bodies move by splice(2) and never enter Python.
`GET /_counts` gives [method, folder, requests, bytes] rows; no bucket can have that name.
"""

import collections
import contextlib
import fcntl
import json
import os
import re
import socket
import sys
import threading
import time

COUNTS_PATH = "/_counts"
_PIPE_BYTES = 256 * 1024
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_CHUNKED = re.compile(rb"\r\ntransfer-encoding:[^\r]*chunked", re.IGNORECASE)


class Counts:
    def __init__(self):
        self._lock, self._rows = threading.Lock(), collections.defaultdict(lambda: [0, 0])

    def add(self, kind, requests, size):
        with self._lock:
            row = self._rows[kind]
            row[0] += requests
            row[1] += size

    def reply(self):
        with self._lock:
            body = json.dumps([[*kind, *row] for kind, row in self._rows.items()]).encode()
        return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


class Direction:
    """One way of a connection. It ends, and tells its target so, when either side is gone."""

    def __init__(self, source, target, count):
        self._source, self._target, self._count = source, target, count

    def __enter__(self):
        self._out, self._in = os.pipe()
        with contextlib.suppress(PermissionError):
            fcntl.fcntl(self._in, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        return self

    def __exit__(self, _kind, error, _traceback):
        os.close(self._out)
        os.close(self._in)
        with contextlib.suppress(OSError):
            self._target.shutdown(socket.SHUT_WR)
        return isinstance(error, OSError | EOFError)

    def read_through(self, end):
        """Takes nothing from the socket past `end`."""
        data = b""
        while not data.endswith(end):
            if not (waiting := self._source.recv(4096, socket.MSG_PEEK)):
                raise EOFError
            at = (data + waiting).find(end)
            data += self._source.recv(len(waiting) if at < 0 else at + len(end) - len(data))
        return data

    def send(self, data):
        self._count(len(data))
        self._target.sendall(data)
        return data

    def move(self, size):
        while size:
            if not (held := os.splice(self._source.fileno(), self._in, min(size, _PIPE_BYTES))):
                raise EOFError
            self._count(held)
            size -= held
            while held:
                held -= os.splice(self._out, self._target.fileno(), held)

    def move_body(self, head):
        if _CHUNKED.search(head):
            while size := int(self.send(self.read_through(b"\r\n")).partition(b";")[0], 16):
                self.move(size + 2)
            while self.send(self.read_through(b"\r\n")) != b"\r\n":
                pass
        elif length := _LENGTH.search(head):
            self.move(int(length[1]))


def _folder(target):
    """The first part of the key in /bucket/key, or nothing for a request about the bucket."""
    return [*target.partition("?")[0].split("/"), ""][2]


def serve(client, store_port, delay, counts):
    # S3 clients do not pipeline, so a reply's bytes belong to the connection's last request.
    kind = ("", "")

    def count(size):
        counts.add(kind, 0, size)

    def pass_replies():
        with Direction(store, client, count) as replies:
            replies.move(sys.maxsize)

    with client, socket.create_connection(("127.0.0.1", store_port)) as store:
        for end in (client, store):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replying = threading.Thread(target=pass_replies)
        replying.start()
        with Direction(client, store, count) as requests:
            while True:
                head = requests.read_through(b"\r\n\r\n")
                method, target, _ = head.decode("latin-1").split(" ", 2)
                if target == COUNTS_PATH:
                    client.sendall(counts.reply())
                    continue
                kind = method, _folder(target)
                counts.add(kind, 1, 0)
                time.sleep(delay)
                requests.move_body(requests.send(head))
        replying.join()


def main():
    port, store_port, delay = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
    counts = Counts()
    with socket.create_server(("127.0.0.1", port), backlog=1024) as listener:
        while True:
            client, _ = listener.accept()
            threading.Thread(target=serve, args=(client, store_port, delay, counts)).start()


if __name__ == "__main__":
    main()
