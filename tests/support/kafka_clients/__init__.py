"""Kafka clients with their default settings, each a process that takes commands.

with client("java", bootstrap) as java:
    java.call("produce", "orders", "a", "b")
    assert java.call("consume", "group", "orders", 2) == ["a", "b"]

| Command                   | Does                                                                |
|---------------------------|---------------------------------------------------------------------|
| produce TOPIC VALUE...    | Sends with the one producer, and waits for every acknowledgement    |
| consume GROUP TOPIC COUNT | Polls the group's one member, from the earliest offset if it is new |
| commit GROUP              | Commits what that member has read                                   |

Client.java has a few more. A command is a line of words with tabs between them, led by a number
that its answer repeats. Commands run side by side.
"""

import contextlib
import functools
import hashlib
import itertools
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path

from tests.support.apache_kafka import LOGGER
from tests.support.jvm import KAFKA, java
from tests.support.programs import cache_folder, system_program
from tests.support.waiting import DEADLINE

_HERE = Path(__file__).parent
JAVA = {"java": KAFKA, "java-3.8": "3.8.1"}
GO = ("franz-go", "sarama", "kafka-go")
_GO_MODULES = (
    "github.com/twmb/franz-go@v1.22.3",
    "github.com/IBM/sarama@v1.62.0",
    "github.com/segmentio/kafka-go@v0.4.51",
)


class ClientError(Exception):
    """What the client handed to its application."""


class Client:
    def __init__(self, process, log):
        self._process, self._log = process, log
        self._numbers, self._answers = itertools.count(), {}
        threading.Thread(target=self._read, daemon=True).start()

    def begin(self, *words):
        """The future of the command's answer."""
        number = str(next(self._numbers))
        answer = self._answers[number] = Future()
        print(number, *words, sep="\t", file=self._process.stdin, flush=True)
        return answer

    def call(self, *words):
        return self.begin(*words).result(2 * DEADLINE)

    def log(self):
        return self._log.read_text(errors="replace")

    def _read(self):
        for line in self._process.stdout:
            number, outcome, *words = line.rstrip("\n").split("\t")
            if outcome == "ok":
                self._answers.pop(number).set_result(words)
            else:
                self._answers.pop(number).set_exception(ClientError(*words))
        for answer in self._answers.values():
            answer.set_exception(RuntimeError(f"the client exited:\n{self.log()[-3000:]}"))


@functools.cache
def _go_program():
    """main.go, built in the user's cache with the modules that it names."""
    source = (_HERE / "main.go").read_text()
    digest = hashlib.sha256(f"{source}{_GO_MODULES}".encode()).hexdigest()[:8]
    built = cache_folder() / f"go-clients-{digest}"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=built.parent) as folder:
            Path(folder, "main.go").write_text(source)
            for step in (["mod", "init", "clients"], ["get", *_GO_MODULES], ["build", "-mod=mod"]):
                subprocess.run([system_program("go"), *step], cwd=folder, check=True)
            Path(folder, "clients").rename(built)
    return built


def _command(name):
    if name in GO:
        return [_go_program(), name]
    if name == "librdkafka":
        return [sys.executable, _HERE / "librdkafka.py"]
    artifacts = (f"org.apache.kafka:kafka-clients:{JAVA[name]}", LOGGER)
    return java(artifacts, _HERE / "Client.java", heap="256m")


@contextlib.contextmanager
def client(name, bootstrap):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*_command(name), bootstrap], stderr=log, **pipes) as process,
    ):
        try:
            yield Client(process, Path(log.name))
        except BaseException:
            print(f"The log of {name} ends:\n{Path(log.name).read_text()[-6000:]}")
            raise
        finally:
            process.kill()
