"""The same seeded requests, valid and not, go to Apache Kafka and to us, and the responses agree.

Where they do not, a row of kafka-responses.md says so. DIFFERENTIAL_SEEDS=50 runs more sequences.

A family of requests is a module with `play(run)`, which sends them, and `DIFFERENCES`, which ties
each difference that it brings about to its row. Every seed must bring about each of them.
"""

import functools
import os
import re

import pytest

from lakestream.groups import classic
from tests.ecosystem.kafka.differential import (
    admin,
    configs,
    consumers,
    fetch,
    groups,
    idempotence,
    offsets,
    produce,
    topics,
    transactions,
)
from tests.ecosystem.kafka.differential.pair import Run
from tests.support.apache_kafka import ApacheKafka
from tests.support.brokers import ThreadBroker
from tests.support.manifests import ROOT
from tests.support.stores import Stores
from tests.support.waiting import until
from tests.support.wire import Wire

FAMILIES = (
    *(topics, configs, produce, fetch, idempotence, transactions),
    *(offsets, groups, consumers, admin),
)
KNOWN = [known for family in FAMILIES for known in family.DIFFERENCES]
SEEDS = range(int(os.environ.get("DIFFERENTIAL_SEEDS", "1")))
NOT_COMPARED = "Sasl.*"  # Neither of the two asks for a login.
AS_OURS = {
    "auto.create.topics.enable": "false",
    "controller.quorum.append.linger.ms": 0,  # These three only save time.
    "group.coordinator.append.linger.ms": 0,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 200,
    "group.consumer.assignment.interval.ms": 0,  # Or else an assignment depends on the clock.
}


def is_ready(wire):
    """Kafka makes its internal topics, and fetches producer ids, when it is first asked."""
    return not (
        wire.call("FindCoordinator", 3, key="any").error_code
        or wire.call("OffsetFetch", 7, group_id="any", topics=None).error_code
        or wire.call("InitProducerId", 4, transactional_id=None).error_code
        or wire.call("FindCoordinator", 3, key="any", key_type=1).error_code
        or wire.call(
            "InitProducerId", 4, transactional_id="any", transaction_timeout_ms=1
        ).error_code
    )


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """Gives the finished run of a family and a seed."""
    stores = Stores.embedded(tmp_path_factory.mktemp("stores"))
    with (
        pytest.MonkeyPatch.context() as patch,
        ApacheKafka(AS_OURS) as kafka,
        ThreadBroker(stores, id=1) as broker,
    ):
        patch.setattr(classic, "GATHERING_MS", 0)  # As this Kafka's initial rebalance delay.
        with Wire(kafka.address) as wire:
            until(lambda: is_ready(wire))

        @functools.cache
        def played(family, seed):
            with Run(kafka.address, broker.address, seed) as run:
                family.play(run)
            return run

        yield played


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__.split(".")[-1])
@pytest.mark.parametrize("seed", SEEDS)
def test_the_responses_differ_exactly_where_they_are_known_to(played, family, seed):
    found = played(family, seed).found
    new = [each for each in found if not any(known.explains(each) for known in KNOWN)]
    assert not new, "\n".join(str(each)[:1500] for each in new[:10])
    gone = [known for known in family.DIFFERENCES if not any(map(known.explains, found))]
    assert not gone, "these no longer occur: take them out, and out of the manual"


def test_every_advertised_version_is_compared(played):
    runs = [played(family, 0) for family in FAMILIES]
    sent = {each for run in runs for each in run.sent}
    shared = {(api, version) for api, versions in runs[0].versions.items() for version in versions}
    assert {each for each in shared - sent if not re.fullmatch(NOT_COMPARED, each[0])} == set()


def test_the_manual_has_exactly_the_rows_of_the_known_differences():
    page = (ROOT / "docs/reference/kafka-responses.md").read_text()
    rows = re.findall(r"(?m)^\| (?!Subject )(.+?) \|", page)
    assert sorted(rows) == sorted({known.row for known in KNOWN})
