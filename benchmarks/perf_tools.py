"""Apache Kafka's kafka-producer-perf-test and kafka-consumer-perf-test, with 1 KiB records."""

import base64
import contextlib
import functools
import re
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import rig
from lakestream.api.units import KIB, MIB
from tests.support import jvm
from tests.support.apache_kafka import DISTRIBUTION
from tests.support.programs import system_program
from tests.support.waiting import until

# The collector's settings are those of Kafka's own scripts, and the heap is their broker's.
_JVM = (
    *("-server", "-Xms1g", "-Xmx1g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20"),
    *("-XX:InitiatingHeapOccupancyPercent=35", "-XX:MaxInlineLevel=15"),
)
_WARNINGS_ONLY = "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"
_TIMEOUT = 600
_TOTAL = re.compile(r"^(\d+) records sent, ([\d.]+) records/sec.* 99th", re.MULTILINE)
_STEADY = re.compile(r"steady state records sent.* (\d+) ms 50th.* (\d+) ms 99th")
_PROGRESS = re.compile(r"^(\d+) records sent.* max latency\.$", re.MULTILINE)
_FAILURE = re.compile(r"^[\w.]+Exception\b.*", re.MULTILINE)


def java(*arguments):
    """The command for a JVM that is measured, and so needs its optimizing compiler."""
    # The tools print their numbers in the JVM's locale.
    flags = [*_JVM, "-Duser.language=en", "-cp", jvm.classpath(*DISTRIBUTION)]
    return [system_program("java"), *flags, *map(str, arguments)]


def light_java(*arguments):
    """The command for one of several JVMs, whose compilers would take the broker's cores."""
    return jvm.java(DISTRIBUTION, *arguments)


@functools.cache
def _payloads():
    """With --record-size the tool draws each byte anew, which would make it the bottleneck."""
    folder = tempfile.TemporaryDirectory()
    lines = (base64.b64encode(value)[:KIB] for value in rig.RANDOM_VALUES[:4096])
    Path(folder.name, "payloads").write_bytes(b"\n".join(lines))
    return folder


def _producer(server, topic, records, rate, settings):
    properties = [f"{name}={value}" for name, value in (settings or {}).items()]
    return [
        *(_WARNINGS_ONLY, "org.apache.kafka.tools.ProducerPerformance"),
        *("--bootstrap-server", server.address, "--topic", topic),
        *("--num-records", records, "--throughput", rate or -1),
        *("--payload-file", Path(_payloads().name, "payloads")),
        *(["--command-property", *properties] if properties else []),
    ]


def _output(arguments):
    done = subprocess.run(java(*arguments), capture_output=True, text=True, timeout=_TIMEOUT)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


class Burst(NamedTuple):
    acknowledged: int
    failed: int  # Expired, or refused.
    rate: float  # Records a second, the wait for metadata included.


def burst(server, topic, records, settings=None):
    """Sends the records to an empty topic as fast as it takes them."""
    count, rate = _TOTAL.search(_output(_producer(server, topic, records, None, settings))).groups()
    sent = Burst(int(count), records - int(count), float(rate))
    # A record that expired in flight may have been stored.
    assert sent.acknowledged <= rig.stored(server, topic) <= records
    return sent


def latency(server, topic, rate, seconds):
    """The p50 and p99 of acknowledgements in whole ms, after a warm-up of the same length."""
    half = round(rate * seconds)
    printed = _output([*_producer(server, topic, 2 * half, rate, None), "--warmup-records", half])
    assert int(_TOTAL.search(printed)[1]) == rig.stored(server, topic) == 2 * half
    return tuple(map(int, _STEADY.search(printed).groups()))


@contextlib.contextmanager
def flood(server, topics, settings=None, *, rate=None, command=java):
    """A producer for each empty topic sends for as long as the block lasts, and none may fail.

    The block begins once all of them have stored a record.
    """
    with tempfile.TemporaryDirectory() as folder:
        logs = {topic: Path(folder, topic) for topic in topics}
        with contextlib.ExitStack() as stack:
            processes = []
            for topic, log in logs.items():
                arguments = _producer(server, topic, 10**9, rate, settings)
                process = subprocess.Popen(
                    command(*arguments, "--reporting-interval", 1000),
                    stdout=stack.enter_context(log.open("w")),
                    stderr=subprocess.STDOUT,
                )
                processes.append(stack.enter_context(process))
                stack.callback(process.kill)
            for topic in topics:
                until(lambda t=topic: rig.stored(server, t), pause=0.2, what="a producer to start")
            yield
            assert all(process.poll() is None for process in processes), "a producer has exited"
        for topic, log in logs.items():
            printed = log.read_text()
            assert not (failure := _FAILURE.search(printed)), failure[0]
            assert sum(map(int, _PROGRESS.findall(printed))) <= rig.stored(server, topic)


class Intake:
    """What some topics gain during a block, by their end offsets."""

    def __init__(self, server, topics):
        self._server, self._topics, self._client = server, topics, rig.admin(server)

    def _now(self):
        return rig.stored(self._server, *self._topics, client=self._client), time.monotonic()

    def __enter__(self):
        self._before = self._now()
        return self

    def __exit__(self, *_):
        records, self.seconds = (b - a for a, b in zip(self._before, self._now(), strict=True))
        self.bytes = records * KIB
        self.mib_a_second = self.bytes / MIB / self.seconds


def consume(server, topic, records):
    """Reads all of the topic in a new group. Gives MiB/s, without the time to join."""
    printed = _output(
        [
            *(_WARNINGS_ONLY, "org.apache.kafka.tools.ConsumerPerformance"),
            *("--bootstrap-server", server.address, "--topic", topic),
            *("--num-records", records, "--timeout", 60_000),
        ]
    )
    header, *_, row = (line.split(", ") for line in printed.splitlines())
    found = dict(zip(header, row, strict=True))
    assert int(found["data.consumed.in.nMsg"]) == records, printed
    assert abs(float(found["data.consumed.in.MB"]) - records * KIB / MIB) < 0.001, printed
    return float(found["fetch.MB.sec"])
