"""Runs an application on brokers that are killed while its records flow."""

import contextlib
import itertools
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition

from tests.support.brokers import BrokerProcess
from tests.support.clients import CheckedProducer
from tests.support.waiting import until
from tests.support.wire import Wire

PARTITIONS = 4  # Of every topic.
PATIENCE = 240
QUIET = "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"


class Topics:
    """A cluster's topics. `settings` are what librdkafka needs to get in."""

    def __init__(self, bootstrap, connect=None, settings=None):
        self.bootstrap, self.settings = bootstrap, settings or {}
        self.connect = connect or (lambda: Wire(bootstrap))

    def create(self, *names, config=None):
        with self.connect() as wire:
            for name in names:
                wire.create_topic(name, PARTITIONS, config)

    def ends(self, topic):
        """The sums of the partitions' stable offsets, and of their ends."""
        asked = [{"partition_index": index, "timestamp": -1} for index in range(PARTITIONS)]
        fields = {"replica_id": -1, "topics": [{"name": topic, "partitions": asked}]}
        with self.connect() as wire:
            # In this order, a stable offset below the end shows a transaction that was open.
            ends, stable = (
                wire.call("ListOffsets", 7, isolation_level=n, **fields) for n in (0, 1)
            )
        return [sum(max(p.offset, 0) for p in r.topics[0].partitions) for r in (stable, ends)]

    def read(self, topic):
        """The key and the value of every committed record, in the order of each partition."""
        settings = {"group.id": "reader", "enable.partition.eof": True, "enable.auto.commit": False}
        consumer = Consumer({"bootstrap.servers": self.bootstrap, **settings, **self.settings})
        with contextlib.closing(consumer):
            consumer.assign([TopicPartition(topic, n, OFFSET_BEGINNING) for n in range(PARTITIONS)])
            records, ended = [], set()

            def at_the_end():
                for message in consumer.consume(100_000, 0.1):
                    if not (error := message.error()):
                        records.append((message.key().decode(), message.value().decode()))
                    else:
                        assert error.code() == KafkaError._PARTITION_EOF, error
                        ended.add(message.partition())
                return len(ended) == PARTITIONS

            until(at_the_end, ignoring=())
        return records

    @contextlib.contextmanager
    def producer(self):
        producer = CheckedProducer(self.bootstrap, {"enable.idempotence": True, **self.settings})
        yield producer
        producer.flush()

    @contextlib.contextmanager
    def fed(self, topic, **options):
        """Gives the list of what `numbered` is sending. `options` are functions of the number."""

        def send(number):
            key, value = numbered(number)
            producer.send(topic, value, key=key, **{k: of(number) for k, of in options.items()})
            return key, value

        with self.producer() as producer, feeding(send) as sent:
            yield sent


class Brokers(Topics, contextlib.ExitStack):
    """Broker processes with their default settings."""

    def __init__(self, stores, count=2, log_in=Wire, settings=None, **variables):
        contextlib.ExitStack.__init__(self)
        self.processes = [BrokerProcess(stores, number, **variables) for number in range(count)]
        bootstrap = ",".join(each.address for each in self.processes)
        super().__init__(bootstrap, lambda: log_in(self.processes[0].address), settings)

    def __enter__(self):
        for each in self.processes:
            self.enter_context(each)
        return self

    def kill_each(self, application, output, *, in_transaction, beside=(), restart_all=False):
        """Sends each broker SIGKILL in turn. Only the first is started again, unless `restart_all`.

        Between them they have led every partition, and coordinated every group and transaction.
        The application must commit more to the topic `output` just before and after each kill,
        and so to each pair of `Topics` and a name that is `beside` it. With `in_transaction`, a
        kill also waits until `output` has undecided records.
        """
        flows = [(self, output), *beside]

        def has_undecided_records():
            stable, end = self.ends(output)
            return stable < end

        def see_records_flow():
            for topics, name in flows:
                _, end = topics.ends(name)  # What lies beyond is written from now on.
                application.wait_for(
                    lambda t=topics, n=name, e=end: t.ends(n)[0] > e, f"more in {name}"
                )

        for broker in self.processes:
            see_records_flow()
            if in_transaction:
                application.wait_for(has_undecided_records, "an open transaction", pause=0.002)
            assert broker.end(signal.SIGKILL) == -signal.SIGKILL
            if restart_all or broker is self.processes[0]:
                broker.start()
            see_records_flow()


def numbered(number):
    return f"key-{number % 16}", str(number)


def by_key(records):
    """The values of each key, in their order."""
    values = {}
    for key, value in records:
        values.setdefault(key, []).append(value)
    return values


@contextlib.contextmanager
def feeding(send):
    """Calls `send` with 0, 1, 2 and so on while the block runs. Gives the list of its results."""
    sent, stop = [], threading.Event()

    def feed():
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            sent.append(send(number))
            time.sleep(0.01)

    with ThreadPoolExecutor(1) as pool:
        feeder = pool.submit(feed)
        try:
            yield sent
        finally:
            stop.set()
        feeder.result()


class Application:
    """Something that must keep running while a test waits for its results."""

    def check(self):
        raise NotImplementedError

    def wait_for(self, condition, what, pause=0.1):
        def checked():
            self.check()
            return condition()

        return until(checked, timeout=PATIENCE, what=what, ignoring=(), pause=pause)


class Program(Application):
    """A process, whose output a failing test shows."""

    def __init__(self, command, folder, variables=None):
        self._log = folder / "program.log"
        with open(self._log, "w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            self._process = subprocess.Popen(command, cwd=folder, env=variables or {}, **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()
        print(self.log()[-8000:])

    def log(self):
        return self._log.read_text(errors="replace")

    def check(self):
        assert self._process.poll() is None, "the program has exited"

    def finish(self):
        """Ends its input, at which it must close its clients and exit."""
        self._process.stdin.close()
        self._process.stdin = None
        assert self._process.wait(PATIENCE) == 0
