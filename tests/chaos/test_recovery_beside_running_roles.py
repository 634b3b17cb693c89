"""`lakestream recover` on a second database, with real brokers on the first and default times."""

import os
import re
import signal
import subprocess
import sys
import threading

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic

from tests.support.brokers import BrokerProcess
from tests.support.databases import restored_copy
from tests.support.waiting import DEADLINE, until


class Load(threading.Thread):
    def __init__(self, address):
        super().__init__(daemon=True)
        self.offsets, self.ended = [], threading.Event()
        self._producer = Producer({"bootstrap.servers": address, "log_level": 0})
        self.start()

    def run(self):
        while not self.ended.wait(0.05):
            self._producer.produce("orders", b"x", on_delivery=self._report)
            self._producer.poll(0)

    def _report(self, error, message):
        if not error:
            self.offsets.append(message.offset())


def test_no_offset_is_acknowledged_twice_and_the_copy_catches_up(server_stores, postgres):
    with BrokerProcess(server_stores, 0) as busy, BrokerProcess(server_stores, 1) as frozen:
        admin = AdminClient({"bootstrap.servers": busy.address, "log_level": 0})
        admin.create_topics([NewTopic("orders", 1)])["orders"].result(DEADLINE)
        os.kill(frozen.process.pid, signal.SIGSTOP)
        until(lambda: len(admin.list_topics(timeout=DEADLINE).brokers) == 1)
        old = Load(busy.address)
        until(lambda: old.offsets)
        second, backed_up = restored_copy(server_stores, postgres), len(old.offsets)
        until(lambda: len(old.offsets) > backed_up + 150)

        urls = ["--metadata", second.metadata, "--storage", second.storage]
        command = [sys.executable, "-m", "lakestream_operator", "recover", "--yes", *urls]
        said = subprocess.check_output(command, text=True)
        os.kill(frozen.process.pid, signal.SIGCONT)
        late = Load(frozen.address)
        with BrokerProcess(second) as broker:
            new = Load(broker.address)
            until(lambda: len(new.offsets) > 20)
            assert not {*old.offsets, *late.offsets} & {*new.offsets}
            for stopped in (busy, frozen):
                assert stopped.process.wait(2 * DEADLINE) == 1
                assert "a recovery has fenced it off" in stopped.log()
            for load in (old, late, new):
                load.ended.set()
                load.join()

    [(exact_below, goes_on_at)] = re.findall(r"exact below offset (\d+).* on at (\d+)", said)
    assert late.offsets == []
    assert old.offsets[backed_up + 150] < int(exact_below)
    assert max(old.offsets) < int(goes_on_at) == min(new.offsets)
