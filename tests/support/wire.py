"""A Kafka client that sends exactly what a test tells it to."""

import socket
import struct
from collections import deque

from lakestream.kafka.wire import codec
from tests.support.waiting import DEADLINE


def request_frame(api, version, fields, correlation_id=1, client_id="test"):
    name = client_id.encode()
    header = struct.pack(">hhih", codec.key_of(api), version, correlation_id, len(name)) + name
    return framed(header + b"".join(codec.encode(f"{api}Request", version, fields)))


def framed(payload):
    return struct.pack(">i", len(payload)) + payload


def produce_fields(topic, records, partition=0, acks=-1):
    data = [{"name": topic, "partition_data": [{"index": partition, "records": records}]}]
    return {"acks": acks, "timeout_ms": 60_000, "topic_data": data}


def fetch_fields(topic, offsets, partition_max_bytes=2**20, **fields):
    """`offsets` maps partitions to offsets. `topic` is a name, or from version 13 an id."""
    partitions = [
        {"partition": index, "fetch_offset": offset, "partition_max_bytes": partition_max_bytes}
        for index, offset in offsets.items()
    ]
    key = "topic" if isinstance(topic, str) else "topic_id"
    return {"min_bytes": 1, "topics": [{key: topic, "partitions": partitions}], **fields}


class Wire:
    """Fields have the snake-case names of Kafka's message definitions."""

    def __init__(self, address, client_id="test", tls=None):
        host, _, port = address.rpartition(":")
        self.socket = socket.create_connection((host, int(port)), timeout=DEADLINE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname=host)
        self.client_id = client_id
        self._sent = 0
        self._expected = deque()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def call(self, api, version, /, **fields):
        self.send(api, version, **fields)
        return self.receive()

    def send(self, api, version, /, **fields):
        self._sent += 1
        if fields.get("acks") != 0:
            self._expected.append((api, version, self._sent))
        self.socket.sendall(request_frame(api, version, fields, self._sent, self.client_id))

    def receive(self):
        api, version, correlation_id = self._expected.popleft()
        frame = self.read_frame()
        assert int.from_bytes(frame[:4]) == correlation_id
        return codec.decode(f"{api}Response", version, memoryview(frame), 4)[0]

    def read_frame(self):
        return self._read(int.from_bytes(self._read(4)))

    def _read(self, size):
        data = bytearray()
        while len(data) < size:
            piece = self.socket.recv(min(size - len(data), 2**20))
            if not piece:
                raise ConnectionResetError("the broker closed the connection")
            data += piece
        return bytes(data)

    def is_closed_by_broker(self):
        """Waits for the broker's next move: true if it hangs up, false if it answers."""
        try:
            return self.socket.recv(1) == b""
        except ConnectionError:
            return True

    def create_topic(self, name, partitions=1, config=None):
        configs = [{"name": key, "value": str(value)} for key, value in (config or {}).items()]
        topic = {
            "name": name,
            "num_partitions": partitions,
            "replication_factor": 1,
            "configs": configs,
        }
        (created,) = self.call("CreateTopics", 7, topics=[topic]).topics
        assert created.error_code == 0, created.error_message
        return created.topic_id

    def produce(self, topic, records, partition=0):
        reply = self.call("Produce", 9, **produce_fields(topic, records, partition))
        return reply.responses[0].partition_responses[0]

    def fetch(self, topic, offset, partition=0, **fields):
        reply = self.call("Fetch", 12, **fetch_fields(topic, {partition: offset}, **fields))
        return reply.responses[0].partitions[0]

    def list_offset(self, topic, timestamp, partition=0):
        partitions = [{"partition_index": partition, "timestamp": timestamp}]
        reply = self.call("ListOffsets", 7, topics=[{"name": topic, "partitions": partitions}])
        return reply.topics[0].partitions[0]
