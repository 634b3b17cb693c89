"""What every API answers while the database is down. tests/ecosystem has the real clients."""

import contextlib
import re

import pytest

from lakestream.kafka.handlers import apis
from lakestream.kafka.wire.errors import Code
from tests.support.api_cases import BEFORE_LOGIN, CASES, LISTINGS, Target, codes
from tests.support.brokers import ThreadBroker
from tests.support.manifests import ROOT
from tests.support.security import log_in, user
from tests.support.servers import Postgres
from tests.support.stores import Stores
from tests.support.wire import Wire

CLOSED = "a closed connection"
USER = "shop.owner"
UNKNOWN = Target("unknown", b"unknown topic id")
REQUESTS = LISTINGS | CASES
FROM_MEMORY = {  # For a topic that the broker knows.
    *("Metadata", "DescribeTopicPartitions", "DescribeConfigs"),
    *("ElectLeaders", "AlterPartitionReassignments"),
}
APIS = {api.name: api for api in apis.APIS if api.name not in BEFORE_LOGIN}


def documented():
    """The manual's table: each API's response. Those that it leaves out need no store."""
    page = (ROOT / "docs/reference/kafka.md").read_text()
    section = page.partition("## When a store is down\n")[2].partition("\n## ")[0]
    return {
        api: {Code[name] for name in re.findall(r"`(\w+)`", answer)} or {CLOSED}
        for apis, answer in re.findall(r"(?m)^\| (.+?) \| (.+?) \|$", section)
        for api in re.findall(r"\w+", apis)
        if api in APIS
    }


@pytest.fixture(scope="module")
def outage(tmp_path_factory):
    """The address of a broker whose database has stopped, and a topic that it knows."""
    storage = Stores.embedded(tmp_path_factory.mktemp("stores")).storage
    with Postgres() as postgres:
        stores = Stores(postgres.new_database(), storage)
        with ThreadBroker(stores, options={"append_timeout": 0.1}, authentication=True) as broker:
            broker.edit(lambda draft: draft.put_user(user(USER)))
            with Wire(broker.address) as wire:
                log_in(wire, USER)
                known = Target("known", wire.create_topic("known"))
            with postgres.down():
                yield broker.address, known


def answer(address, api, version, target):
    with Wire(address) as wire, contextlib.suppress(ConnectionError):
        log_in(wire, USER)
        return codes(wire.call(api, version, **REQUESTS[api].request(target)))
    return {CLOSED}


@pytest.mark.parametrize("api", APIS)
def test_an_outage_gets_the_answer_that_clients_retry(outage, api):
    address, known = outage
    expected = documented().get(api)
    for version in {APIS[api].min_version, APIS[api].max_version}:
        of_known, of_unknown = (answer(address, api, version, each) for each in (known, UNKNOWN))
        if expected is None:
            assert of_known == of_unknown == {REQUESTS[api].gets} - {Code.NONE}
            continue
        assert of_unknown and of_unknown <= expected
        if api in FROM_MEMORY:
            assert of_known == {REQUESTS[api].gets} - {Code.NONE}
        else:
            assert of_known and of_known <= expected
