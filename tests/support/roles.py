"""The compactor and GC as real processes, beside `BrokerProcess`."""

import sys

from tests.support.brokers import BrokerProcess

# Python's wall clock alone is skewed; the engine must take its times from the database.
_MAIN = """
import os, time
skew, real = int(os.environ.get("CLOCK_SKEW", 0)) * 10**9, time.time_ns
if skew:
    time.time_ns = lambda: real() + skew
    time.time = lambda: (real() + skew) / 1e9
from lakestream_operator.cli.main import main
main()
"""


class RoleProcess(BrokerProcess):
    def __init__(self, role, stores, broker_id=0, **variables):
        super().__init__(stores, broker_id, **variables)
        self.role, self.name = role, f"{role}-{broker_id}"

    def command(self):
        return [sys.executable, "-c", _MAIN, self.role]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        from prometheus_client.parser import text_string_to_metric_families

        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics"))
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )
